// oneTBB's dependence graphs: a continue_node a task, joined with make_edge, and run again by messaging the roots.
// The argument is the number of threads. The one that waits works too, and is one of them.
#include <oneapi/tbb/flow_graph.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/version.h>

#include <deque>

#include "serve.hpp"

using tbb::flow::continue_msg;
using Node = tbb::flow::continue_node<continue_msg>;

class Graph {
  public:
    Graph(tbb::global_control&, const Shape& shape, auto body) {
        for (std::size_t i = 0; i < shape.size(); ++i) {
            auto& node = nodes_.emplace_back(graph_, [work = body(i)](const continue_msg&) { work(); });
            if (shape[i].empty()) roots_.push_back(&node);
            for (auto predecessor : shape[i]) tbb::flow::make_edge(nodes_[predecessor], node);
        }
    }

    double run() {
        return seconds_of([&] {
            for (auto root : roots_) root->try_put(continue_msg());
            graph_.wait_for_all();
        });
    }

  private:
    tbb::flow::graph graph_;
    std::deque<Node> nodes_;
    std::vector<Node*> roots_;
};

int main(int argc, char** argv) {
    if (argc != 2) return 2;
    tbb::global_control threads(tbb::global_control::max_allowed_parallelism, std::stoul(argv[1]));
    return serve<Graph>(threads, std::string("oneTBB ") + TBB_runtime_version());
}
