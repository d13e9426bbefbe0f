// Preloaded into the binary by disk.rs. It gives each call that changes something under a folder
// named "disturbed" a line such as "fsync disturbed/model", and goes by these variables:
//
//   FAULT_LOG     a file that gets all lines
//   FAULT_AT      the line at which to act
//   FAULT_ACTION  "full" fails as a full disk does, "kill" dies, "hang" never returns
//
// It also makes reading fail, and reports the size of a disk:
//
//   FAULT_READ    a line such as "open disturbed/a.json" or "read disturbed/a.json"
//   FAULT_READS   a file that gets those lines, each read with its bytes
//   FAULT_ERRNO   the error that this call gets
//   FAULT_ONCE    if set, it gets that only the first time
//   FAULT_DISK    the disk's size and its free room, in KiB
//   FAULT_SLOW    the milliseconds that each read at an offset takes
//   FAULT_LOCKS   "all" grants every lock, and "none" has no locks, as cluster file systems may
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define LINE_BYTES 4200

static int is_chosen(const char *call, const char *path) {
    const char *inside = strstr(path, "disturbed");
    const char *log = getenv("FAULT_LOG"), *chosen = getenv("FAULT_AT");
    if (!inside) return 0;
    char line[LINE_BYTES];
    snprintf(line, sizeof line, "%s %s", call, inside);
    FILE *file = log ? fopen(log, "a") : NULL;
    if (file) {
        fprintf(file, "%s\n", line);
        fclose(file);
    }
    return chosen && !strcmp(line, chosen);
}

static const char *path_of(int descriptor, char path[LINE_BYTES / 2]) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, LINE_BYTES / 2 - 1);
    path[length > 0 ? length : 0] = 0;
    return path;
}

static int is_chosen_file(const char *call, int descriptor) {
    char path[LINE_BYTES / 2];
    return is_chosen(call, path_of(descriptor, path));
}

static int fails_to_read(const char *call, const char *path, size_t bytes) {
    static int count;
    const char *inside = strstr(path, "disturbed"), *chosen = getenv("FAULT_READ");
    FILE *file = inside && getenv("FAULT_READS") ? fopen(getenv("FAULT_READS"), "a") : NULL;
    if (file) {
        fprintf(file, "%s %s %zu\n", call, inside, bytes);
        fclose(file);
    }
    if (!inside || !chosen) return 0;
    char line[LINE_BYTES];
    snprintf(line, sizeof line, "%s %s", call, inside);
    if (strcmp(line, chosen) || (getenv("FAULT_ONCE") && __sync_fetch_and_add(&count, 1))) return 0;
    errno = atoi(getenv("FAULT_ERRNO"));
    return 1;
}

static int act(void) {
    const char *action = getenv("FAULT_ACTION");
    if (!strcmp(action, "kill")) raise(SIGKILL);
    while (!strcmp(action, "hang")) pause();
    errno = ENOSPC;
    return -1;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    if (fails_to_read("open", path, 0)) return -1;
    return flags & O_CREAT && is_chosen("create", path) ? act() : REAL(open64)(path, flags, mode);
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t offset) {
    char path[LINE_BYTES / 2];
    const char *slow = getenv("FAULT_SLOW");
    if (slow && strstr(path_of(file, path), "disturbed")) usleep(1000 * atoi(slow));
    return fails_to_read("read", path_of(file, path), count) ? -1 : REAL(pread64)(file, bytes, count, offset);
}

int flock(int file, int operation) {
    const char *locks = getenv("FAULT_LOCKS");
    if (!locks) return REAL(flock)(file, operation);
    errno = ENOSYS;
    return strcmp(locks, "all") ? -1 : 0;
}

int statvfs(const char *path, struct statvfs *disk) {
    int result = REAL(statvfs)(path, disk);
    const char *sizes = getenv("FAULT_DISK");
    if (sizes && sscanf(sizes, "%lu %lu", &disk->f_blocks, &disk->f_bavail) == 2) disk->f_frsize = 1024;
    return result;
}

// Half of the bytes still fit.
ssize_t write(int file, const void *bytes, size_t count) {
    if (!is_chosen_file("write", file)) return REAL(write)(file, bytes, count);
    REAL(write)(file, bytes, count / 2);
    return act();
}

int fsync(int file) { return is_chosen_file("sync", file) ? act() : REAL(fsync)(file); }
int fdatasync(int file) { return is_chosen_file("sync", file) ? act() : REAL(fdatasync)(file); }
int mkdir(const char *path, mode_t mode) { return is_chosen("mkdir", path) ? act() : REAL(mkdir)(path, mode); }
int rename(const char *from, const char *to) { return is_chosen("rename", to) ? act() : REAL(rename)(from, to); }
int unlink(const char *path) { return is_chosen("remove", path) ? act() : REAL(unlink)(path); }
int rmdir(const char *path) { return is_chosen("remove", path) ? act() : REAL(rmdir)(path); }
