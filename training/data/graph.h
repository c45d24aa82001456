// Reading the edges of a graph.
#pragma once

#include "training/data/encoding.h"
#include "training/io/tables/text.h"

namespace sparseloom::training {

/// Each file is Matrix Market, or a table with two columns of node ids and perhaps one of weights.
Edges read_edges(const std::vector<std::string>& paths, const EdgeFormat& spec,
                 const Vocabulary& nodes, const std::string& other_encoding = "");

bool is_matrix_market(const std::filesystem::path& file, const std::string& encoding);
/// Adds entry (i, j) as an edge from the j-th node to the i-th.
void read_matrix_market(TextFile text, int32_t nodes, Edges& edges);

/// The training edges, between the same nodes as they are numbered in another `file`.
Edges renumber_edges(const Encoding& encoding, const Vocabulary& nodes, const std::string& file);

}  // namespace sparseloom::training
