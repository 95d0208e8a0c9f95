// Taskflow's static graphs: built once with emplace and precede, then run again and again on one executor.
// The argument is the number of workers. Besides the requests of serve.hpp:
//
//   wavefront SIDE   builds and runs a square wavefront, and answers how many of its tasks ran in order
#include <taskflow/taskflow.hpp>

#include "serve.hpp"

class Graph {
  public:
    Graph(tf::Executor& executor, const Shape& shape, auto body) : executor_(executor) {
        std::vector<tf::Task> tasks;
        for (std::size_t i = 0; i < shape.size(); ++i) tasks.push_back(flow_.emplace(body(i)));
        for (std::size_t i = 0; i < shape.size(); ++i)
            for (auto predecessor : shape[i]) tasks[predecessor].precede(tasks[i]);
    }

    double run() {
        return seconds_of([&] { executor_.run(flow_).wait(); });
    }

    double run_n(std::size_t passes) {
        return seconds_of([&] { executor_.run_n(flow_, passes).wait(); });
    }

  private:
    tf::Executor& executor_;
    tf::Taskflow flow_;
};

// Holds nothing for a task but what Taskflow does, as this is where its memory is measured.
std::int64_t wavefront(tf::Executor& executor, int side) {
    tf::Taskflow flow;
    std::vector<tf::Task> latest(side);
    std::vector<std::int64_t> depths(side);
    for (int row = 0; row < side; ++row)
        for (int column = 0; column < side; ++column) {
            auto task = flow.emplace([&depths, row, column] {
                if (depths[column] == row && (column == 0 || depths[column - 1] > row)) ++depths[column];
            });
            if (row > 0) latest[column].precede(task);
            if (column > 0) latest[column - 1].precede(task);
            latest[column] = task;
        }
    executor.run(flow).wait();
    return std::reduce(depths.begin(), depths.end());
}

int main(int argc, char** argv) {
    if (argc != 2) return 2;
    tf::Executor executor(std::stoul(argv[1]));
    Requests requests{{"wavefront", [&] { std::cout << wavefront(executor, read_number()); }}};
    return serve<Graph>(executor, std::string("Taskflow ") + tf::version(), requests);
}
