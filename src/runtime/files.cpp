#include "runtime/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "core/error.h"

namespace convprim {
namespace {

constexpr const char *kUnreadable = "cannot be read", *kUnwritable = "cannot be written";

void check_system(bool succeeded, const char* what) {
  if (!succeeded) fail(CONVPRIM_STATUS_BAD_PARAM, what, ": ", std::strerror(errno));
}

void check_size(const char* verb, size_t bytes, size_t most_bytes) {
  if (bytes > most_bytes)
    fail(CONVPRIM_STATUS_BAD_PARAM, verb, bytes, " bytes, but the limit is ", most_bytes >> 20, " MB");
}

class File {
 public:
  File(int number, const char* what) : number_(number) { check_system(number >= 0, what); }
  ~File() { close(number_); }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  int number() const { return number_; }

 private:
  int number_;
};

// Where the path's links lead, even if no file is there yet.
std::filesystem::path target_of(const std::string& path) {
  constexpr int kMostLinks = 40;  // as in Linux
  std::error_code error;
  std::filesystem::path target = std::filesystem::absolute(path, error);
  for (int links = 0; links < kMostLinks && std::filesystem::is_symlink(target, error); ++links)
    target = target.parent_path() / std::filesystem::read_symlink(target, error);
  return target;
}

// The new file has no name until it is whole, so a process that is killed leaves nothing. A file system that cannot do
// that, such as NFS, gets the scratch name from the start.
void replace(const std::filesystem::path& path, const std::string& bytes) {
  const std::string scratch = text(path.string(), ".", getpid(), ".tmp");
  const int nameless = open(path.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  unlink(scratch.c_str());
  const File file(nameless >= 0 ? nameless : open(scratch.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666),
                  kUnwritable);
  try {
    if (struct stat old{}; stat(path.c_str(), &old) == 0) {
      // Only root may keep another's ownership, and a member of the group may keep that.
      [[maybe_unused]] const bool kept =
          fchown(file.number(), old.st_uid, old.st_gid) == 0 || fchown(file.number(), uid_t(-1), old.st_gid) == 0;
      fchmod(file.number(), old.st_mode & 0777);
    }
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = write(file.number(), &bytes[done], bytes.size() - done);
      check_system(count > 0, kUnwritable);
      done += size_t(count);
    }
    check_system(fsync(file.number()) == 0, kUnwritable);
    if (nameless >= 0)
      check_system(
          linkat(AT_FDCWD, text("/proc/self/fd/", nameless).c_str(), AT_FDCWD, scratch.c_str(), AT_SYMLINK_FOLLOW) == 0,
          kUnwritable);
    check_system(rename(scratch.c_str(), path.c_str()) == 0, kUnwritable);
  } catch (...) {
    unlink(scratch.c_str());
    throw;
  }
}

}  // namespace

bool file_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0 || errno != ENOENT; }

std::string read_file(const std::string& path, size_t most_bytes) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const File file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), kUnreadable);
  struct stat status {};
  check_system(fstat(file.number(), &status) == 0, kUnreadable);
  if (!S_ISREG(status.st_mode)) fail(CONVPRIM_STATUS_BAD_PARAM, "is not a regular file");
  check_size("has ", size_t(status.st_size), most_bytes);
  std::string bytes(size_t(status.st_size), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file.number(), &bytes[done], bytes.size() - done);
    check_system(count >= 0, kUnreadable);
    if (count == 0) bytes.resize(done);
    done += size_t(count);
  }
  return bytes;
}

void rewrite_file(const std::string& path, size_t most_bytes,
                  const std::function<std::string(const std::string&)>& change) {
  const std::filesystem::path target = target_of(path);
  // The lock is on the folder, since the file is replaced. A file system without locks still gets whole files.
  const File folder(open(target.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), kUnwritable);
  flock(folder.number(), LOCK_EX);
  const std::string bytes = change(file_exists(target) ? read_file(target, most_bytes) : "");
  check_size("would have ", bytes.size(), most_bytes);
  // Renaming asks only for the folder's permission, and root has every file's.
  if (struct stat old{}; stat(target.c_str(), &old) == 0 &&
                         ((old.st_mode & 0222) == 0 || faccessat(AT_FDCWD, target.c_str(), W_OK, AT_EACCESS) != 0))
    fail(CONVPRIM_STATUS_BAD_PARAM, "is read-only");
  replace(target, bytes);
}

}  // namespace convprim
