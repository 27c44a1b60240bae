// The work that waits on each stream under `run --compute`, and the order in which it is done.
// Any order that CUDA allows is fair, so these are the ones that a careless host would least like.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

using Handle = void*;  // A stream, event, graph, module or descriptor.

// A place in a stream, which is reached once that many of its jobs are done.
struct Mark {
  Handle stream = nullptr;
  long count = 0;
};

struct Job {
  Mark after;                  // It cannot start before this is reached.
  std::function<bool()> work;  // A copy or a fill. False means that its memory is not there.
  long ticket = 0;             // Or else the name of a function that Python holds.
};

class Queues {
 public:
  void push(Handle stream, Job job) { queues_[stream].jobs.push_back(std::move(job)); }

  Mark end_of(Handle stream) {
    return {stream, queues_[stream].done + long(queues_[stream].jobs.size())};
  }

  bool reached(Mark mark) { return queues_[mark.stream].done >= mark.count; }

  std::deque<Mark> ends() {
    std::deque<Mark> marks;
    for (auto& [stream, _] : queues_) marks.push_back(end_of(stream));
    return marks;
  }

  // The stream whose first job is to run now, while the host waits for `goal`.
  Handle choose(Mark goal, const std::string& order) {
    if (order == "early") {
      for (auto one = queues_.rbegin(); one != queues_.rend(); ++one)
        if (one->first && can_start(one->first)) return one->first;
    } else if (order == "mixed") {
      for (size_t tries = 0; tries < queues_.size(); tries++) {
        auto next = queues_.upper_bound(latest_);
        latest_ = (next == queues_.end() ? queues_.begin() : next)->first;
        if (can_start(latest_)) return latest_;
      }
    }
    while (!can_start(goal.stream)) goal = first(goal.stream).after;
    return goal.stream;
  }

  Job& first(Handle stream) { return queues_[stream].jobs.front(); }

  void finish_first(Handle stream) {
    queues_[stream].jobs.pop_front();
    queues_[stream].done++;
  }

 private:
  struct Queue {
    std::deque<Job> jobs;
    long done = 0;
  };

  bool can_start(Handle stream) {
    return !queues_[stream].jobs.empty() && reached(first(stream).after);
  }

  std::map<Handle, Queue> queues_;
  Handle latest_ = nullptr;
};
