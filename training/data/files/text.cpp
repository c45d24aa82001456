#include "training/data/files/text.h"

#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/util/compression.h>
#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "training/data/files/arrow_status.h"

namespace sparseloom::training {
namespace {

using namespace std::string_view_literals;

constexpr size_t kReadBytes = 1 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::shared_ptr<arrow::io::InputStream> open_bytes(const std::string& file) {
  const std::string magic = first_bytes(file);
  if (magic == "PK\x03\x04" || magic == "\xD0\xCF\x11\xE0") {
    throw UserError(file, ": is a zip archive or a spreadsheet; unpack it, or save it as CSV");
  }
  const auto raw = check_read(arrow::io::ReadableFile::Open(file), file);
  const bool gzip = magic.starts_with("\x1F\x8B");
  if (!gzip && magic != "\x28\xB5\x2F\xFD") {
    return raw;
  }
  const auto codec = check_read(
      arrow::util::Codec::Create(gzip ? arrow::Compression::GZIP : arrow::Compression::ZSTD), file);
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

std::string marked_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
    return "UTF-32";
  }
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return "UTF-16";
  }
  return bytes.starts_with(kByteOrderMark) ? "UTF-8" : "";
}

std::shared_ptr<void> open_converter(const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw UserError("data.encoding: unknown encoding ", quote(encoding), "; `iconv -l` lists them");
  }
  return {converter, iconv_close};
}

}  // namespace

std::string first_bytes(const std::filesystem::path& file) {
  std::string bytes(4, '\0');
  bytes.resize(std::ifstream(file, std::ios::binary).read(bytes.data(), 4).gcount());
  return bytes;
}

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
    : name_(file.string()), encoding_(std::move(encoding)), stream_(open_bytes(name_)) {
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
  decode(/*at_end=*/count == 0);
  unify_line_ends(old_size);

  if (const size_t zero = text_.find('\0', old_size); zero != std::string::npos) {
    throw UserError(name_, ", line ", line_ + count_lines(pending().substr(0, zero)),
                    ": has a zero byte, so it is not text; for UTF-16 without a byte-order mark, "
                    "set data.encoding");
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

void TextFile::decode(bool at_end) {
  if (std::exchange(at_start_, false)) {
    if (std::string marked = marked_encoding(bytes_); !marked.empty()) {
      encoding_ = std::move(marked);
    }
  }
  // ASCII reads the same in UTF-8 and in Windows-1252, so the first other byte decides.
  if ((encoding_.empty() || encoding_ == "UTF-8") && is_ascii(bytes_)) {
    text_ += bytes_;
    bytes_.clear();
    return;
  }
  if (encoding_.empty()) {
    const size_t old_size = text_.size();
    const std::string original = bytes_;
    encoding_ = "UTF-8";
    if (convert()) {
      return;
    }
    note(name_ + " is not UTF-8, and is read as Windows-1252; data.encoding names another");
    text_.resize(old_size);
    bytes_ = original;
    encoding_ = "WINDOWS-1252";
    converter_.reset();
  }
  if (!convert() || (at_end && !bytes_.empty())) {
    throw UserError(name_, ", line ", line_ + count_lines(pending()), ": is not valid ", encoding_,
                    " text; set data.encoding to the file's encoding");
  }
}

/// Moves whole characters from bytes_ to text_. False at an invalid one.
bool TextFile::convert() {
  if (!converter_) {
    converter_ = open_converter(encoding_);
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
  return valid;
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
