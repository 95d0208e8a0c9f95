// What the C++ task-graph peers share: the requests they answer, one a line, and the task that checks their order.
//
//   version                      the library's name and version
//   graph N M FROM TO FROM TO..  builds N empty tasks with M edges, and answers N
//   check                        runs the same shape once with order-checking tasks, and answers their checksum
//   time R                       runs the empty graph R times, and answers the mean seconds of a run
#pragma once

#include <chrono>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

// Each task's predecessors.
using Shape = std::vector<std::vector<std::size_t>>;

inline Shape read_shape() {
    std::size_t tasks = 0, edges = 0, from = 0, to = 0;
    std::cin >> tasks >> edges;
    Shape shape(tasks);
    while (edges-- > 0 && std::cin >> from >> to) shape.at(to).push_back(from);
    return shape;
}

// The twin of `stamp` in workloads/compiled.py: a task run early, twice or never changes the sum of the stamps.
inline void stamp(std::size_t task, const Shape& shape, std::vector<std::int64_t>& stamps) {
    std::int64_t total = task;
    for (auto predecessor : shape[task]) total += stamps[predecessor];
    stamps[task] += total % 1000003 + 1;
}

// A Graph is made from (pool, shape, body), where body(i) gives the callable for task i, and has run().
template <class Graph, class Pool>
int serve(Pool& pool, const std::string& version) {
    std::ios::sync_with_stdio(false);
    Shape shape;
    std::optional<Graph> empty;
    for (std::string request; std::cin >> request;) {
        if (request == "version") {
            std::cout << version << std::endl;
        } else if (request == "graph") {
            shape = read_shape();
            empty.emplace(pool, shape, [](std::size_t) { return [] {}; });
            std::cout << shape.size() << std::endl;
        } else if (request == "check") {
            std::vector<std::int64_t> stamps(shape.size());
            Graph(pool, shape, [&](std::size_t task) { return [&, task] { stamp(task, shape, stamps); }; }).run();
            std::cout << std::reduce(stamps.begin(), stamps.end()) << std::endl;
        } else if (int repeats = 0; request == "time" && empty && std::cin >> repeats) {
            auto start = std::chrono::steady_clock::now();
            for (int i = 0; i < repeats; ++i) empty->run();
            std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
            std::cout << elapsed.count() / repeats << std::endl;
        } else {
            std::cerr << "cannot answer: " << request << '\n';
            return 2;
        }
    }
    return 0;
}
