// Preloaded into the binary by disk.rs. It gives each call that changes something under a folder
// named "disturbed" a line such as "fsync disturbed/model", and goes by these variables:
//
//   FAULT_LOG     a file that gets all lines
//   FAULT_AT      the line at which to act
//   FAULT_ACTION  "full" fails as a full disk does, "kill" dies, "hang" never returns
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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

static int is_chosen_file(const char *call, int descriptor) {
    char link[64], path[LINE_BYTES / 2] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && is_chosen(call, path);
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
    return flags & O_CREAT && is_chosen("create", path) ? act() : REAL(open64)(path, flags, mode);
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
