// moodycamel's ConcurrentQueue, without tokens: producers enqueue one item at a time, and one consumer takes batches.
//
//   move BYTES PRODUCERS N BATCH   moves N items from each producer, and answers the seconds and the items' sum
#include <concurrentqueue/concurrentqueue.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

template <int Bytes>
struct Item {
    std::int64_t words[Bytes / 8];
};

template <int Bytes>
void move_items(int producers, std::int64_t each, std::size_t batch) {
    moodycamel::ConcurrentQueue<Item<Bytes>> queue(65536);
    std::vector<Item<Bytes>> taken(batch);
    std::vector<std::jthread> threads;
    std::int64_t sum = 0;
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < producers; ++i)
        threads.emplace_back([&queue, each] {
            for (std::int64_t number = 0; number < each; ++number) queue.enqueue(Item<Bytes>{{number}});
        });
    for (std::int64_t left = each * producers; left > 0;) {
        auto count = queue.try_dequeue_bulk(taken.begin(), batch);
        for (std::size_t i = 0; i < count; ++i) sum += taken[i].words[0];
        left -= count;
        if (count == 0) std::this_thread::yield();
    }
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::cout << elapsed.count() << ' ' << sum << std::endl;
}

int main() {
    std::string request;
    int bytes = 0, producers = 0;
    std::int64_t each = 0;
    std::size_t batch = 0;
    while (std::cin >> request >> bytes >> producers >> each >> batch) {
        if (request != "move" || (bytes != 8 && bytes != 64)) return 2;
        (bytes == 8 ? move_items<8> : move_items<64>)(producers, each, batch);
    }
}
