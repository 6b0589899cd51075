// A FUSE view of a folder that behaves as a network mount does. mount.py builds it, and explains its settings.
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int backing, switches;

enum access { READS, WRITES };

static double setting(const char *name) { return atof(getenv(name)); }
static int is_on(const char *name) { return faccessat(switches, name, F_OK, 0) == 0; }
static const char *inside(const char *path) { return path[1] ? path + 1 : "."; }
static int result(long value) { return value < 0 ? -errno : value; }

// Every call comes through here. Returns the error to answer with, or 0.
static int admit(enum access access) {
  while (is_on("stall") || is_on("stutter") || (access == WRITES && is_on("stall-writes"))) usleep(10000);
  if (setting("LATENCY")) usleep(setting("LATENCY") * 1e6);
  return is_on("stale") ? -ESTALE : 0;
}

#define PASS(access, call) return admit(access) ?: result(call)

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
  // As on NFS, a file that another client removes is gone for those that have it open, too.
  config->use_ino = config->hard_remove = config->direct_io = 1;
  config->entry_timeout = setting("NAMES");
  config->attr_timeout = setting("ATTRIBUTES");
  config->negative_timeout = setting("MISSES");
  return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file) {
  PASS(READS, file ? fstat(file->fh, status) : fstatat(backing, inside(path), status, AT_SYMLINK_NOFOLLOW));
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags) {
  if (!path) return -ENOENT;
  int descriptor = admit(READS) ?: result(openat(backing, inside(path), O_RDONLY | O_DIRECTORY));
  if (descriptor < 0) return descriptor;
  DIR *folder = fdopendir(descriptor);
  for (struct dirent *entry; (entry = readdir(folder));) {
    // Without FUSE_FILL_DIR_PLUS, so that a listing leaves cached misses in place, as on gcsfuse.
    struct stat status = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
    fill(buffer, entry->d_name, &status, 0, 0);
  }
  return closedir(folder);
}

static int on_mkdir(const char *path, mode_t mode) { PASS(WRITES, mkdirat(backing, inside(path), mode)); }
static int on_unlink(const char *path) { PASS(WRITES, unlinkat(backing, inside(path), 0)); }
static int on_rmdir(const char *path) { PASS(WRITES, unlinkat(backing, inside(path), AT_REMOVEDIR)); }

static int on_rename(const char *from, const char *to, unsigned flags) {
  if (setting("RENAME_ERROR")) return -setting("RENAME_ERROR");
  PASS(WRITES, renameat(backing, inside(from), backing, inside(to)));
}

static int on_link(const char *from, const char *to) {
  if (setting("LINK_ERROR")) return -setting("LINK_ERROR");
  PASS(WRITES, linkat(backing, inside(from), backing, inside(to), 0));
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *file) {
  if (!file) return -ENOSYS;
  PASS(WRITES, ftruncate(file->fh, size));
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file) {
  int descriptor = admit(file->flags & O_CREAT ? WRITES : READS)
                       ?: result(openat(backing, inside(path), file->flags & ~O_DIRECT, mode));
  if (descriptor < 0) return descriptor;
  file->fh = descriptor;
  return 0;
}

static int on_open(const char *path, struct fuse_file_info *file) { return on_create(path, 0, file); }

static int on_read(const char *path, char *buffer, size_t count, off_t offset, struct fuse_file_info *file) {
  PASS(READS, pread(file->fh, buffer, count, offset));
}

static int on_write(const char *path, const char *data, size_t count, off_t offset,
                    struct fuse_file_info *file) {
  PASS(WRITES, pwrite(file->fh, data, count, offset));
}

static int on_fsync(const char *path, int data_only, struct fuse_file_info *file) {
  if (path && strstr(path, ".safetensors")) usleep(setting("SYNC") * 1e6);
  admit(WRITES);  // It never fails: that would mean lost data, which is no hiccup.
  return 0;
}

static int on_release(const char *path, struct fuse_file_info *file) { return result(close(file->fh)); }
static int on_statfs(const char *path, struct statvfs *status) { return result(fstatvfs(backing, status)); }

static const struct fuse_operations operations = {
    .init = on_init,     .getattr = on_getattr, .readdir = on_readdir, .mkdir = on_mkdir,
    .unlink = on_unlink, .rmdir = on_rmdir,     .rename = on_rename,   .link = on_link,
    .create = on_create, .open = on_open,       .read = on_read,       .write = on_write,
    .fsync = on_fsync,   .release = on_release, .statfs = on_statfs,   .truncate = on_truncate,
};

int main(int count, char **arguments) {
  backing = open(getenv("BACKING"), O_DIRECTORY);
  switches = open(getenv("SWITCHES"), O_DIRECTORY);
  return fuse_main(count, arguments, &operations, NULL);
}
