#include "training/data/log/log.h"

#include "training/io/storage/hash.h"

namespace sparseloom::training {

uint64_t Log::digest(uint64_t seed) const {
  return timelines.digest(hash_bytes(ArchiveWriter::bytes_of(users, items), seed));
}

RecordFile::Place Log::save(RecordFile& file) const {
  const RecordFile::Place own = timelines.save(file);
  const RecordFile::Place of_test = test.timelines.save(file);
  return file.append(users, items, rows, own, test.users, test.rows, of_test);
}

Log Log::load(const RecordFile& file, const RecordFile::Place& place) {
  Log log;
  RecordFile::Place own, of_test;
  file.read(place, log.users, log.items, log.rows, own, log.test.users, log.test.rows, of_test);
  log.timelines = Timelines::load(file, own);
  log.test.timelines = Timelines::load(file, of_test);
  return log;
}

}  // namespace sparseloom::training
