// ExecuTorch's thread pool, for kernels that need scratch memory on each thread.

#pragma once

#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <algorithm>
#include <atomic>

namespace etbackend {

// The count is fixed when a delegate loads, since the arena has scratch for that many.
class Threads {
 public:
  int64_t count() const { return count_; }

  // Calls `run(worker, task)` for each task, with `worker` below `count()`. `run` must not throw.
  // `cost` is the total work in multiply-adds or the like: a little is not worth waking a thread.
  template <class Run>
  void each(int64_t tasks, double cost, const Run& run) const {
    std::atomic<int64_t> next{0};
    auto work = [&](int64_t worker, int64_t) {
      for (int64_t task = next++; task < tasks; task = next++) run(worker, task);
    };
    if (count_ == 1 || tasks <= 1 || cost < 2e5) return work(0, 1);
    executorch::extension::parallel_for(0, std::min(count_, tasks), 1, work);
  }

 private:
  int64_t count_ = std::max<int64_t>(executorch::extension::get_thread_count(), 1);
};

}  // namespace etbackend
