// A std::deque behind a std::mutex, and moodycamel's ConcurrentQueue with a token for each thread, one item at a time.
//
//   QUEUE ROLES N   QUEUE is mutex or moodycamel. ROLES has a letter a thread: p puts N items, t takes N, and b does
//                   both in turn. Answers the seconds, and the sum of the items taken.
#include <concurrentqueue/concurrentqueue.h>

#include <atomic>
#include <deque>
#include <latch>
#include <mutex>
#include <thread>

#include "serve.hpp"

struct Locked {
    std::mutex mutex;
    std::deque<std::int64_t> items;

    struct User {
        Locked& queue;

        void put(std::int64_t item) {
            std::lock_guard held(queue.mutex);
            queue.items.push_back(item);
        }

        bool take(std::int64_t& item) {
            std::lock_guard held(queue.mutex);
            if (queue.items.empty()) return false;
            item = queue.items.front();
            queue.items.pop_front();
            return true;
        }
    };
};

struct Moodycamel : moodycamel::ConcurrentQueue<std::int64_t> {
    struct User {
        Moodycamel& queue;
        moodycamel::ProducerToken producer{queue};
        moodycamel::ConsumerToken consumer{queue};

        void put(std::int64_t item) { queue.enqueue(producer, item); }
        bool take(std::int64_t& item) { return queue.try_dequeue(consumer, item); }
    };
};

template <class Queue>
void move_items(const std::string& roles, std::int64_t each) {
    Queue queue;
    std::atomic<std::int64_t> sum = 0;
    std::latch start(roles.size() + 1);
    std::vector<std::jthread> threads;
    for (char role : roles)
        threads.emplace_back([&, role, each] {
            typename Queue::User user{queue};
            std::int64_t total = 0, item = 0;
            start.arrive_and_wait();
            for (std::int64_t number = 0; number < each; ++number) {
                if (role != 't') user.put(number);
                if (role == 'p') continue;
                while (!user.take(item)) std::this_thread::yield();
                total += item;
            }
            sum += total;
        });
    auto seconds = seconds_of([&] {
        start.arrive_and_wait();
        threads.clear();
    });
    std::cout << seconds << ' ' << sum << std::endl;
}

int main() {
    std::int64_t each = 0;
    for (std::string queue, roles; std::cin >> queue >> roles >> each;) {
        if (queue != "mutex" && queue != "moodycamel") return 2;
        (queue == "mutex" ? move_items<Locked> : move_items<Moodycamel>)(roles, each);
    }
}
