#include "training/train/report/history.h"

#include <fcntl.h>

#include <chrono>
#include <fstream>
#include <nlohmann/json.hpp>

#include "training/config/load.h"
#include "training/train/report/tensorboard.h"

namespace sparseloom::training {
namespace {

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string events_of(const Node& record) {
  std::string events;
  const auto add = [&](const std::string& tag, const Node& value) {
    if (value) {
      events +=
          scalar_event(record["time"].number(), record["step"].integer(), tag, value.number());
    }
  };
  for (const char* split : {"train", "valid"}) {
    for (const Node& metric : record[split].members()) {
      add(concat(split, "/", metric.key()), metric);
    }
  }
  for (const char* key : {"learning_rate", "rows_per_second"}) {
    add(concat("train/", key), record[key]);
  }
  return events;
}

}  // namespace

History::History(const RunFolder& folder, int64_t epochs) {
  std::string lines;
  std::string events = version_event(wall_time());
  std::ifstream stored(folder.history());
  for (std::string line; std::getline(stored, line);) {
    try {
      const Node record = parse_json(line, "");
      if (record["epoch"].integer() <= epochs) {
        events += events_of(record);
        lines += line + "\n";
        records_.push_back(record);
      }
    } catch (const UserError&) {
      note(folder.history().string() + " had a broken line, which is left out");
    }
  }
  folder.write(folder.history(), lines);
  folder.write(folder.events(), events);
  lines_.emplace(folder.history(), O_WRONLY | O_APPEND);
  events_.emplace(folder.events(), O_WRONLY | O_APPEND);
}

void History::add(const EpochRecord& epoch) {
  Json json = {{"epoch", epoch.epoch},
               {"step", epoch.step},
               {"time", wall_time()},
               {"seconds", epoch.seconds},
               {"rows_per_second", epoch.rows_per_second},
               {"learning_rate", epoch.learning_rate},
               {"train", {{"loss", epoch.loss}}}};
  if (epoch.valid) {
    json["valid"] = epoch.valid->json();
  }
  const Node& record = records_.emplace_back(std::move(json));
  lines_->write(record.dump() + "\n");
  events_->write(events_of(record));
}

}  // namespace sparseloom::training
