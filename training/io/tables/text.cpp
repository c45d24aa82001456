#include "training/io/tables/text.h"

#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/util/compression.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "training/io/tables/arrow_status.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {
namespace {

using namespace std::string_view_literals;

constexpr size_t kReadBytes = 1 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Enough to recognise a format.
std::string first_bytes(const std::string& file) {
  std::string bytes(10, '\0');
  bytes.resize(std::ifstream(file, std::ios::binary).read(bytes.data(), 10).gcount());
  return bytes;
}

std::optional<arrow::Compression::type> compression_of(std::string_view magic) {
  if (magic.starts_with("\x1F\x8B")) {
    return arrow::Compression::GZIP;
  }
  if (magic.starts_with("BZh") && magic.ends_with("1AY&SY")) {
    return arrow::Compression::BZ2;
  }
  return magic.starts_with("\x28\xB5\x2F\xFD") ? std::optional(arrow::Compression::ZSTD)
                                               : std::nullopt;
}

std::shared_ptr<arrow::io::InputStream> open_bytes(const std::string& file) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kNotRead = {{
      {"PK\x03\x04", "is a zip archive or a spreadsheet; unpack it, or save it as CSV"},
      {"\xD0\xCF\x11\xE0", "is a spreadsheet; save it as CSV"},
      {"\xFD\x37zXZ", "is compressed with xz; unpack it, or use gzip, bzip2 or zstd"},
      {"\x04\x22\x4D\x18", "is compressed with lz4; unpack it, or use gzip, bzip2 or zstd"},
      {"7z\xBC\xAF", "is a 7z archive; unpack it"},
      {"ARROW1\0"sv, "is an Arrow or Feather file; save it as Parquet"},
      {"Obj\x01", "is an Avro file; save it as Parquet"},
  }};
  const std::string magic = first_bytes(file);
  for (const auto& [start, advice] : kNotRead) {
    if (magic.starts_with(start)) {
      throw UserError(file, ": ", advice);
    }
  }
  const auto raw = check_read(arrow::io::ReadableFile::Open(file), file);
  const std::optional<arrow::Compression::type> compression = compression_of(magic);
  if (!compression) {
    return raw;
  }
  const auto codec = check_read(arrow::util::Codec::Create(*compression), file);
  return check_read(arrow::io::CompressedInputStream::Make(codec.get(), raw), file);
}

bool is_ascii(std::string_view bytes) {
  uint64_t seen = 0;
  for (; bytes.size() >= sizeof(seen); bytes.remove_prefix(sizeof(seen))) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), sizeof(word));
    seen |= word;
  }
  for (const char byte : bytes) {
    seen |= static_cast<unsigned char>(byte);
  }
  return (seen & 0x8080808080808080) == 0;
}

std::shared_ptr<void> open_converter(const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw UserError("data.encoding: unknown encoding ", quote(encoding), "; `iconv -l` lists them");
  }
  return {converter, iconv_close};
}

}  // namespace

bool is_parquet(const std::filesystem::path& file) { return first_bytes(file).starts_with("PAR1"); }

int64_t count_lines(std::string_view text) {
  constexpr size_t kSpan = 128;  // A count of fixed length that fits in a byte is vectorised.
  int64_t count = 0;
  for (; text.size() >= kSpan; text.remove_prefix(kSpan)) {
    uint8_t in_span = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < kSpan; ++i) {
      in_span += text[i] == '\n';
    }
    count += in_span;
  }
  return count + std::ranges::count(text, '\n');
}

TextFile::TextFile(const std::filesystem::path& file, std::string encoding)
    : name_(file.string()),
      encoding_(encoding.empty() ? "UTF-8" : std::move(encoding)),
      stream_(open_bytes(name_)),
      converter_(open_converter(encoding_)) {
  while (pending().find('\n') == std::string_view::npos && read_more()) {
  }
  if (text_.starts_with(kByteOrderMark)) {
    consume(kByteOrderMark.size());
  }
}

bool TextFile::read_more() {
  if (!stream_) {
    return false;
  }
  if (pending().size() > kMaxLineBytes) {
    throw UserError(name_, ", line ", line_, ": the row is longer than the limit of ",
                    kMaxLineBytes >> 20, " MiB; is a quote left open?");
  }
  text_.erase(0, std::exchange(start_, 0));
  const size_t old_size = text_.size();
  const size_t kept = bytes_.size();
  bytes_.resize(kept + kReadBytes);
  const int64_t count = check_read(stream_->Read(kReadBytes, &bytes_[kept]), name_);
  bytes_.resize(kept + count);
  // Read in another encoding, every letter that is not ASCII would silently become others.
  if (line_ == 1 && text_.empty() && bytes_.starts_with(kByteOrderMark) &&
      loose_name(encoding_) != "utf8") {
    refuse_bytes(1, "is marked as UTF-8, and not " + encoding_);
  }
  decode(/*at_end=*/count == 0);
  unify_line_ends(old_size);

  if (const size_t zero = text_.find('\0', old_size); zero != std::string::npos) {
    refuse_bytes(line_ + count_lines(pending().substr(0, zero)), "has a zero byte");
  }
  if (text_.size() > old_size) {
    ends_line_ = text_.back() == '\n';
  }
  if (count == 0) {
    text_ += ends_line_ ? "" : "\n";
    stream_.reset();
  }
  return true;
}

void TextFile::refuse_bytes(int64_t line, const std::string& fault) const {
  throw UserError(
      name_, ", line ", line, ": ", fault,
      "; save it as UTF-8, or name its encoding in data.encoding or --encoding, such as "
      "WINDOWS-1252 (western Europe), WINDOWS-1250 (central Europe), WINDOWS-1251 "
      "(Cyrillic), GBK, SHIFT_JIS or UTF-16");
}

/// Moves whole characters from bytes_ to text_.
void TextFile::decode(bool at_end) {
  if (encoding_ == "UTF-8" && is_ascii(bytes_)) {  // iconv would take longer than all the parsing.
    text_ += bytes_;
    bytes_.clear();
    return;
  }
  size_t in_left = bytes_.size();
  size_t out_left = 4 * in_left;
  text_.resize(text_.size() + out_left);
  char* in = bytes_.data();
  char* out = text_.data() + text_.size() - out_left;
  const bool valid =
      iconv(converter_.get(), &in, &in_left, &out, &out_left) != SIZE_MAX || errno != EILSEQ;
  text_.resize(text_.size() - out_left);
  bytes_.erase(0, bytes_.size() - in_left);
  if (!valid || (at_end && !bytes_.empty())) {
    refuse_bytes(line_ + count_lines(pending()), concat("is not valid ", encoding_, " text"));
  }
}

void TextFile::unify_line_ends(size_t from) {
  if (!after_carriage_return_ && text_.find('\r', from) == std::string::npos) {
    return;
  }
  size_t end = from;
  for (const char c : std::string_view(text_).substr(from)) {
    if (c != '\n' || !after_carriage_return_) {
      text_[end++] = c == '\r' ? '\n' : c;
    }
    after_carriage_return_ = c == '\r';
  }
  text_.resize(end);
}

void TextFile::consume(size_t bytes) {
  line_ += count_lines(pending().substr(0, bytes));
  start_ += bytes;
}

std::optional<std::string_view> TextFile::next_line() {
  do {
    if (const size_t end = pending().find('\n'); end != std::string_view::npos) {
      const std::string_view line = pending().substr(0, end);
      start_ += end + 1;
      ++line_;
      return line;
    }
  } while (read_more());
  return std::nullopt;
}

void TextFile::replace(std::string_view from, std::string_view to) {
  for (size_t at = text_.find(from, start_); at != std::string::npos; at = text_.find(from, at)) {
    text_.replace(at, from.size(), to);
  }
}

}  // namespace sparseloom::training
