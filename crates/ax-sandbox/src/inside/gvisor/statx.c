/* Preloaded under a gVisor that refuses AT_NO_AUTOMOUNT, which ls and stat pass. It works with any C library. */
#define _GNU_SOURCE
#include <linux/fcntl.h>
#include <sys/syscall.h>

long syscall(long number, ...);

int statx(int folder, const char *path, int flags, unsigned mask, void *status) {
    return syscall(SYS_statx, folder, path, flags & ~AT_NO_AUTOMOUNT, mask, status);
}
