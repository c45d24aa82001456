// Two quotes that were meant as text, as in 32", make one value of all the rows between them.
#pragma once

#include <span>
#include <string_view>

namespace sparseloom::training {

/// Whether most lines of the value at `column` of a row would be rows like it, but for the quotes.
bool has_swallowed_rows(std::span<const std::string_view> row, size_t column, char separator);

}  // namespace sparseloom::training
