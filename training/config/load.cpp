#include "training/config/load.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxBytes = 16 << 20;
constexpr int kMaxDepth = 32;
constexpr size_t kMaxKeys = 10'000;

/// Refuses duplicate keys and deep nesting while the text is being parsed.
class StructureCheck {
 public:
  explicit StructureCheck(std::string origin) : origin_(std::move(origin)) {}

  bool operator()(int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxDepth) {
      throw UserError(origin_, ": nested more than ", kMaxDepth, " levels deep");
    }
    if (event == Json::parse_event_t::object_start) {
      objects_.emplace_back();
    } else if (event == Json::parse_event_t::object_end) {
      objects_.pop_back();
    } else if (event == Json::parse_event_t::key) {
      Object& object = objects_.back();
      object.latest = parsed.get<std::string>();
      if (!object.keys.insert(object.latest).second) {
        throw UserError(origin_, ": duplicate key ", quote(path()));
      }
      if (object.keys.size() > kMaxKeys) {
        throw UserError(origin_, ": an object has more than ", kMaxKeys, " keys");
      }
    }
    return true;
  }

 private:
  struct Object {
    std::set<std::string> keys;
    std::string latest;
  };

  std::string path() const {
    std::string joined;
    for (const Object& object : objects_) {
      joined += (joined.empty() ? "" : ".") + object.latest;
    }
    return joined;
  }

  std::string origin_;
  std::vector<Object> objects_;
};

Json parse(std::string_view text, const std::string& origin) {
  if (text.find('\0') != std::string_view::npos) {
    throw UserError(origin, ": is not UTF-8 text; save it as UTF-8");
  }
  try {
    return Json::parse(text, StructureCheck(origin), /*allow_exceptions=*/true,
                       /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    // Drop the library's "[json.exception...] " prefix, and its echo of bytes that may not be text.
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    throw UserError(origin, ": ", message.substr(0, message.find("; last read")).substr(0, 300));
  }
}

std::string read_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  for (std::array<char, 1 << 16> part{}; stream.read(part.data(), part.size()).gcount() > 0;) {
    if (text.append(part.data(), stream.gcount()).size() > kMaxBytes) {
      throw UserError(file.string(), ": larger than the limit of ", kMaxBytes >> 20, " MiB");
    }
  }
  if (!stream.is_open() || stream.bad()) {
    throw UserError("cannot read ", file.string(), ": ", std::strerror(errno));
  }
  return text;
}

void make_absolute(Json& value, const fs::path& base) {
  if (value.is_string() && !value.get_ref<std::string&>().empty()) {
    value = (base / value.get<std::string>()).string();
  } else if (value.is_array()) {
    for (Json& element : value) {
      make_absolute(element, base);
    }
  }
}

void resolve_paths(Json& config, const fs::path& base) {
  for (const char* place :
       {"/data/train", "/data/valid", "/data/test", "/data/cache", "/data/graph/edges",
        "/data/log/users", "/data/log/items", "/train/from"}) {
    if (const Json::json_pointer pointer(place); config.contains(pointer)) {
      make_absolute(config[pointer], base);
    }
  }
  if (config.contains("tables")) {
    for (Json& table : config["tables"]) {
      if (table.contains("pretrained")) {
        make_absolute(table["pretrained"], base);
      }
    }
  }
}

/// The element of a list that `part` names, by its position or by its "name".
Json::iterator find_element(Json& list, const std::string& part) {
  size_t index = 0;
  const char* end = part.data() + part.size();
  if (const auto parsed = std::from_chars(part.data(), end, index);
      parsed.ec == std::errc() && parsed.ptr == end) {
    return list.begin() + static_cast<std::ptrdiff_t>(std::min(index, list.size()));
  }
  return std::find_if(list.begin(), list.end(), [&](const Json& element) {
    return element.contains("name") && element["name"] == part;
  });
}

/// "model[1].units" and "model.1.units" have the same parts.
std::vector<std::string> split_key(std::string_view key) {
  std::vector<std::string> parts(1);
  for (const char c : key) {
    if (c == '.' || c == '[') {
      parts.emplace_back();
    } else if (c != ']') {
      parts.back() += c;
    }
  }
  return parts;
}

void apply_override(Json& config, const std::string& assignment) {
  const std::string origin = "--set " + quote(assignment);
  const size_t equals = assignment.find('=');
  const std::vector<std::string> parts = split_key(assignment.substr(0, equals));
  if (equals == std::string::npos || parts.size() > kMaxDepth ||
      std::ranges::any_of(parts, &std::string::empty)) {
    throw UserError(origin, ": expected KEY=VALUE, as in train.epochs=3");
  }
  const std::string text = assignment.substr(equals + 1);
  const Json value = Json::accept(text) ? parse(text, origin) : Json(text);

  Json* place = &config;
  for (const std::string& part : parts) {
    const bool remove = value.is_null() && &part == &parts.back();
    if (place->is_array()) {
      const auto element = find_element(*place, part);
      if (element == place->end()) {
        throw UserError(origin, ": the list has no element ", quote(part));
      }
      if (remove) {
        place->erase(element);
        return;
      }
      place = &*element;
    } else if (!place->is_object() && !place->is_null()) {
      throw UserError(origin, ": cannot set ", quote(part), " inside a ", place->type_name());
    } else if (value.is_null() && !place->contains(part)) {
      return;
    } else if (remove) {
      place->erase(part);
      return;
    } else {
      place = &(*place)[part];
    }
  }
  *place = value;
}

}  // namespace

Node parse_json(std::string_view text, const std::string& origin) {
  return Node(parse(text, origin));
}

Node with_overrides(Json config, const std::vector<std::string>& overrides) {
  for (const std::string& assignment : overrides) {
    apply_override(config, assignment);
  }
  resolve_paths(config, fs::current_path());
  return Node(std::move(config));
}

Node load_config(const fs::path& file, const std::vector<std::string>& overrides) {
  Json json = parse(read_file(file), file.string());
  if (!json.is_object()) {
    throw UserError(file.string(), ": a config must be a JSON object");
  }
  resolve_paths(json, fs::absolute(file).parent_path());
  Node config = with_overrides(std::move(json), overrides);
  const Node version = config["version"];
  if (version.integer_or(kConfigVersion, 1) > kConfigVersion) {
    version.fail("is ", version.dump(), ", but this sparseloom reads configs up to version ",
                 kConfigVersion, "; upgrade it");
  }
  return config;
}

}  // namespace sparseloom::training
