/* Stands in for libcuda and for NVML: a whole GPU (0), and a MIG slice (1) that knows only its memory. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, NO_DEVICE = 100, DRIVER_MISMATCH = 803 };

static const char *setting(const char *name, const char *usual) { return getenv(name) ? getenv(name) : usual; }
static int has_fault(const char *fault) { return !strcmp(setting("PRETEND_FAULT", ""), fault); }
/* One digit for each device, between commas. */
static const char *visible(void) { return setting("CUDA_VISIBLE_DEVICES", "0,1"); }

int cuInit(unsigned flags) {
    if (has_fault("hang")) pause();
    if (has_fault("crash")) _exit(9);
    return has_fault("mismatch") ? DRIVER_MISMATCH : strspn(visible(), "01") ? 0 : NO_DEVICE;
}
int cuDriverGetVersion(int *version) { *version = atoi(setting("PRETEND_CUDA", "13000")); return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int *count) { *count = (strlen(visible()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible()[2 * index] - '0'; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Pretend %d", device); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device ? 0xcc : 0xaa, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device ? 0xbb : 0xaa, 16); return 0; }

typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
#define IS_SLICE(gpu) ((gpu) == 'M')

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
    while (!access(setting("PRETEND_HANG_WHILE", ""), F_OK)) usleep(20000);
    *gpu = uuid[0];
    return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long gpu, Memory *memory) {
    memory->total = (IS_SLICE(gpu) ? 10ULL : 80ULL) << 30;
    memory->used = 1 << 30;
    return 0;
}
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *percent) { *percent = 25; return IS_SLICE(gpu) * NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = 70500; return IS_SLICE(gpu) * NOT_SUPPORTED; }
int nvmlDeviceGetPowerManagementLimit(long gpu, unsigned *mw) { *mw = 700000; return IS_SLICE(gpu) * NOT_SUPPORTED; }
/* A joule for each reading, so that a test can count them. */
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *mj) {
    static unsigned long long readings;
    if (IS_SLICE(gpu)) return NOT_SUPPORTED;
    *mj = 1000 * ++readings;
    return 0;
}

/* A process takes memory of the whole GPU by writing a number of bytes into the file PRETEND_USE/<pid>. */
typedef struct { unsigned pid; unsigned long long bytes; unsigned slice, part; } Process;

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, Process *processes) {
    unsigned found = 0;
    DIR *folder = IS_SLICE(gpu) ? NULL : opendir(setting("PRETEND_USE", ""));
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        char path[4096];
        Process process = {atoi(entry->d_name)};
        snprintf(path, sizeof path, "%s/%s", setting("PRETEND_USE", ""), entry->d_name);
        FILE *file = process.pid && !kill(process.pid, 0) ? fopen(path, "r") : NULL;
        if (file && fscanf(file, "%llu", &process.bytes) == 1 && found++ < *count) processes[found - 1] = process;
        if (file) fclose(file);
    }
    if (folder) closedir(folder);
    int is_short = found > *count;
    *count = found;
    return is_short * INSUFFICIENT_SIZE;
}
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 80ULL << 30;
    return 0;
}
