// Taskflow's static graphs: built once with emplace and precede, then run again and again on one executor.
// The argument is the number of workers.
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

    void run() { executor_.run(flow_).wait(); }

  private:
    tf::Executor& executor_;
    tf::Taskflow flow_;
};

int main(int argc, char** argv) {
    if (argc != 2) return 2;
    tf::Executor executor(std::stoul(argv[1]));
    return serve<Graph>(executor, std::string("Taskflow ") + tf::version());
}
