// Threads that share out numbered tasks with the caller, and sleep in between.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace dro {

class ThreadPool {
 public:
  // `most` includes the thread that calls `run`. The others start when they are first needed.
  explicit ThreadPool(int most) : most_(most) {}
  ~ThreadPool() { stop(); }

  // Runs tasks 0 to count - 1. If any throws, so does this, once all have ended.
  void run(int count, const std::function<void(int)>& task) {
    while (int(threads_.size()) + 1 < std::min(most_, count))
      threads_.emplace_back([this] { serve(); });
    std::unique_lock lock(mutex_);
    task_ = &task;
    unstarted_ = unfinished_ = count;
    posted_.notify_all();
    work(lock);
    finished_.wait(lock, [&] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      posted_.wait(lock, [&] { return stopping_ || unstarted_ > 0; });
      work(lock);
    }
  }

  void work(std::unique_lock<std::mutex>& lock) {
    while (unstarted_ > 0) {
      const int index = --unstarted_;
      std::exception_ptr failure;
      lock.unlock();
      try {
        (*task_)(index);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      if (failure) failure_ = failure;
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  const int most_;
  const std::function<void(int)>* task_ = nullptr;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  int unstarted_ = 0, unfinished_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

// A pool that outlasts a fork. A child has none of its parent's threads, so it can neither use nor
// stop that pool: it lets it lie, and starts its own.
class Workers {
 public:
  explicit Workers(int most) : most_(most), pool_(std::make_unique<ThreadPool>(most)) {}
  ~Workers() {
    if (owner_ != getpid()) static_cast<void>(pool_.release());
  }

  void run(int count, const std::function<void(int)>& task) {
    if (most_ > 1 && owner_ != getpid()) {
      static_cast<void>(pool_.release());
      pool_ = std::make_unique<ThreadPool>(most_);
      owner_ = getpid();
    }
    pool_->run(count, task);
  }

 private:
  const int most_;
  std::unique_ptr<ThreadPool> pool_;
  pid_t owner_ = getpid();
};

}  // namespace dro
