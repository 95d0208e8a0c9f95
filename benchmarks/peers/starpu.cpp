// StarPU on CPU workers, with its default scheduler. The argument is the number of workers.
//
// StarPU has no graph to run again. So that it is timed on the same work as the others, tasks are submitted while it is
// paused, off the clock. It also stays paused between requests, since its idle workers spin. Besides serve.hpp's:
//
//   insert SIDE   inserts the tasks of a product of SIDE x SIDE tiles, then runs them: the inserts' seconds, a checksum
#include <starpu.h>

#include <cstdlib>

#include "serve.hpp"

void must(int status) {
    if (status == 0) return;
    std::cerr << "StarPU failed with status " << status << '\n';
    std::_Exit(1);
}

double run_submitted() {
    auto seconds = seconds_of([] {
        starpu_resume();
        must(starpu_task_wait_for_all());
    });
    starpu_pause();
    return seconds;
}

class Graph {
  public:
    Graph(starpu_conf&, const Shape& shape, auto body) : shape_(shape) {
        for (std::size_t i = 0; i < shape.size(); ++i) bodies_.emplace_back(body(i));
        starpu_codelet_init(&codelet_);
        codelet_.cpu_funcs[0] = [](void**, void* work) { (*static_cast<std::function<void()>*>(work))(); };
    }

    double run() {
        std::vector<starpu_task*> tasks, predecessors;
        for (std::size_t i = 0; i < shape_.size(); ++i) {
            auto task = tasks.emplace_back(starpu_task_create());
            task->cl = &codelet_;
            task->cl_arg = &bodies_[i];
            task->destroy = 0;  // freeing the graph is off the others' clocks too
            predecessors.clear();
            for (auto predecessor : shape_[i]) predecessors.push_back(tasks[predecessor]);
            starpu_task_declare_deps_array(task, predecessors.size(), predecessors.data());
        }
        for (auto task : tasks) must(starpu_task_submit(task));
        auto seconds = run_submitted();
        for (auto task : tasks) starpu_task_destroy(task);
        return seconds;
    }

  private:
    Shape shape_;
    std::vector<std::function<void()>> bodies_;
    starpu_codelet codelet_;
};

// The twin of `multiply` in building.py.
void multiply(void** tiles, void*) {
    auto corner = [&](int i) -> std::int64_t& { return *reinterpret_cast<std::int64_t*>(STARPU_MATRIX_GET_PTR(tiles[i])); };
    corner(2) = (3 * corner(2) + corner(0) * corner(1)) % 1000003;
}

void insert() {
    constexpr int tile = 4;
    int side = read_number(), width = side * tile;
    std::vector<std::int64_t> matrices[3];
    std::vector<starpu_data_handle_t> handles[3];
    for (int m = 0; m < 3; ++m) {
        matrices[m].resize(width * width);
        std::iota(matrices[m].begin(), matrices[m].end(), m);
        for (int i = 0; i < side * side; ++i) {
            auto corner = reinterpret_cast<std::uintptr_t>(&matrices[m][(i / side * width + i % side) * tile]);
            starpu_matrix_data_register(&handles[m].emplace_back(), STARPU_MAIN_RAM, corner, width, tile, tile, 8);
        }
    }
    starpu_codelet codelet;
    starpu_codelet_init(&codelet);
    codelet.cpu_funcs[0] = multiply;
    codelet.nbuffers = 3;
    codelet.modes[0] = codelet.modes[1] = STARPU_R;
    codelet.modes[2] = STARPU_RW;
    auto& [a, b, c] = handles;
    auto seconds = seconds_of([&] {
        for (int k = 0; k < side; ++k)
            for (int i = 0; i < side; ++i)
                for (int j = 0; j < side; ++j)
                    must(starpu_task_insert(&codelet, STARPU_R, a[i * side + k], STARPU_R, b[k * side + j], STARPU_RW,
                                            c[i * side + j], 0));
    });
    starpu_resume();
    must(starpu_task_wait_for_all());
    for (auto& matrix : handles)
        for (auto handle : matrix) starpu_data_unregister(handle);
    starpu_pause();
    std::cout << seconds << ' ' << std::reduce(matrices[2].begin(), matrices[2].end());
}

int main(int argc, char** argv) {
    if (argc != 2) return 2;
    starpu_conf conf;
    must(starpu_conf_init(&conf));
    conf.ncpus = std::stoi(argv[1]);
    conf.ncuda = conf.nopencl = 0;
    must(starpu_init(&conf));
    must(starpu_worker_get_count() - conf.ncpus);
    starpu_pause();
    int major = 0, minor = 0, release = 0;
    starpu_get_version(&major, &minor, &release);
    auto version = "StarPU " + std::to_string(major) + '.' + std::to_string(minor) + '.' + std::to_string(release);
    int status = serve<Graph>(conf, version, {{"insert", insert}});
    starpu_resume();
    starpu_shutdown();
    return status;
}
