// A file of vectors, as `export` writes it: "id", then a list "vector" or "vector_0", "vector_1"
// and so on.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "training/io/tables/table.h"

namespace sparseloom::training {

/// What `export` calls the row of ids that training never saw.
inline constexpr std::string_view kUnseenId = "<unseen>";

/// Calls `visit` on each block, with its ids. The block has the ids' column and then `others`.
void for_each_pretrained(
    const std::string& file, const std::string& key, std::vector<ColumnRequest> others,
    const std::function<void(const Block&, std::span<const std::string_view>)>& visit);

}  // namespace sparseloom::training
