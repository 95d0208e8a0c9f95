// What the C++ task-graph peers share: the requests they answer, one a line, and the task that checks their order.
//
//   version                      the library's name and version
//   graph N M FROM TO FROM TO..  builds N tasks with M edges, and answers N
//   time R                       runs the graph R times with empty tasks, and answers the mean seconds of a run
//   repeat R                     the seconds of one run_n of R passes with empty tasks, if the peer has such a call
//   work I                       runs it once with order-checking tasks of I iterations: the seconds and the checksum
//   alone I                      the seconds that one such task takes when it is simply called
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

// Each task's predecessors.
using Shape = std::vector<std::vector<std::size_t>>;

// A peer's own further requests. Each reads its arguments and writes its answer.
using Requests = std::map<std::string, std::function<void()>>;

inline std::int64_t read_number() {
    std::int64_t number = 0;
    std::cin >> number;
    return number;
}

inline Shape read_shape() {
    std::size_t tasks = 0, edges = 0, from = 0, to = 0;
    std::cin >> tasks >> edges;
    Shape shape(tasks);
    while (edges-- > 0 && std::cin >> from >> to) shape.at(to).push_back(from);
    return shape;
}

double seconds_of(auto work) {
    auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The twin of `stamp` in workloads/compiled.py: a task run early, twice or never changes the sum of the stamps.
struct Stamps {
    Shape shape;
    std::vector<std::int64_t> values;
    std::int64_t iterations = 0;

    [[gnu::noipa]] void stamp(std::size_t task) {
        std::int64_t total = task;
        for (auto predecessor : shape[task]) total += values[predecessor];
        for (std::int64_t i = 0; i < iterations; ++i) total = (total * 48271 + 1) % 2147483647;
        values[task] += total % 1000003 + 1;
    }
};

// A Graph is made from (pool, shape, body), where body(i) gives the callable for task i. Its run() returns seconds.
template <class Graph, class Pool>
int serve(Pool& pool, const std::string& version, Requests requests = {}) {
    std::ios::sync_with_stdio(false);
    Stamps stamps;
    std::optional<Graph> empty, stamping;
    requests["version"] = [&] { std::cout << version; };
    requests["graph"] = [&] {
        stamps.shape = read_shape();
        empty.emplace(pool, stamps.shape, [](std::size_t) { return [] {}; });
        stamping.emplace(pool, stamps.shape, [&](std::size_t task) { return [&stamps, task] { stamps.stamp(task); }; });
        std::cout << stamps.shape.size();
    };
    requests["time"] = [&] {
        auto repeats = read_number();
        double seconds = 0;
        for (int i = 0; i < repeats; ++i) seconds += empty.value().run();
        std::cout << seconds / repeats;
    };
    if constexpr (requires { empty->run_n(1); })
        requests["repeat"] = [&] { std::cout << empty.value().run_n(read_number()); };
    requests["work"] = [&] {
        stamps.iterations = read_number();
        stamps.values.assign(stamps.shape.size(), 0);
        auto seconds = stamping.value().run();
        std::cout << seconds << ' ' << std::reduce(stamps.values.begin(), stamps.values.end());
    };
    requests["alone"] = [] {
        Stamps one{Shape(1), {0}, read_number()};
        std::cout << seconds_of([&] { one.stamp(0); });
    };
    for (std::string request; std::cin >> request; std::cout << std::endl) {
        if (!requests.contains(request)) {
            std::cerr << "cannot answer: " << request << '\n';
            return 2;
        }
        requests[request]();
    }
    return 0;
}
