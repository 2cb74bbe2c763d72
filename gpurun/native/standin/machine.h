/* The state behind the stand-in driver, shared by its libnvidia-ml.so.1 and libcuda.so.1.
 *
 * $GPURUN_SANDBOX/machine describes the hardware and its faults; gpurun.driver.standin writes it.
 * $GPURUN_SANDBOX/contexts holds one file for each CUDA context, which its process keeps locked while it lives.
 * A process without that variable, such as root's keeper, uses the folder that the library itself is in.
 */
#ifndef STANDIN_MACHINE_H
#define STANDIN_MACHINE_H

#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_DEVICES 128
#define MAX_PROCESSES 256

enum { COMPUTE = 1, GRAPHICS = 2, MPS = 4 };

/* The fields of these three structures are explained in gpurun.driver.standin. */
struct device {
    char uuid[48], name[96], unsupported[128], errors[1024], near_cpus[520], levels[320], links[320];
    int index;          /* NVML's index. A MIG instance has its parent's. */
    long long instance; /* -1 for a whole GPU. */
    long long memory, reserved, used, utilization, compute_mode, minor, mig, mig_slots;
    long long nvlink, pcie_switch, numa, numa_memory;
    long long memory_limits, lost, hang, display, temperature, power, persistence;
    long long recovery_action, rows_corrected, rows_uncorrected, remap_pending, remap_failed, ecc_errors;
    long long retirement_pending, clock_events, fabric_state, fabric_status;
};

struct process {
    int device;
    long long kinds, pid, memory; /* A pid of 0 is outside our PID namespace. A memory of -1 is unknown. */
    bool busy;                    /* A context that has just done work. */
    long long utilization;
};

struct machine {
    char version[80], checkpoint_errors[256];
    long long cuda_version, init_error, count_error, init_delay_ms, hang, crash, old_driver, nodes;
    long long cuda_reversed, nvml_starts_cuda, copy_delay_ms, saved_memory_stays;
    int64_t stamp;
    int devices, processes, scripted; /* The first `scripted` processes come from the description. */
    struct device device[MAX_DEVICES];
    struct process process[MAX_PROCESSES];
};

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED, CHECKPOINTING, RESTORING }; /* CUprocessState. */

struct checkpoint {
    int64_t state, reached_ms; /* Until then, its memory is being copied. */
    int64_t is_lost;           /* A Restore has failed, and so will every other. */
};

/* What a context's file holds. Its own process never writes `checkpoint`. */
struct context_record {
    char uuid[48];
    int64_t memory, busy_until_ms;
    struct checkpoint checkpoint;
};

/* Bring `machine` up to date with the description and, if asked, the live contexts. False if there is no sandbox. */
bool machine_refresh(struct machine *machine, bool with_contexts);
long long machine_used(const struct machine *machine, int device);
bool sandbox_path(char *path, unsigned size, const char *name);
long long machine_free(const struct machine *machine, int device);
int state_of(const struct context_record *record);
int64_t now_ms(void);
/* The number after "key=" in a list of such pairs that are separated by spaces, or `otherwise`. */
int listed(const char *list, const char *key, int otherwise);

/* Memory limits. `folder` is the path of a cgroup. A limit of -1 is none. */
bool cgroup_folder(int pid, char *folder, unsigned size);
bool limit_set(const struct device *device, const char *folder, long long limit);
long long limit_get(const struct device *device, const char *folder);
long long limit_used(const struct machine *machine, int device, const char *folder);
/* Lower these two to what the limit on this process's cgroup allows. */
void limit_apply(const struct machine *machine, int device, long long *available, long long *total);

#endif
