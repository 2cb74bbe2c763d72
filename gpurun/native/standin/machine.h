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
    long long lost, hang, display, temperature, power, persistence;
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
    char version[80];
    long long cuda_version, init_error, count_error, init_delay_ms, hang, crash, old_driver, nodes;
    long long cuda_reversed, nvml_starts_cuda;
    int64_t stamp;
    int devices, processes, scripted; /* The first `scripted` processes come from the description. */
    struct device device[MAX_DEVICES];
    struct process process[MAX_PROCESSES];
};

/* What a context's file holds. */
struct context_record {
    char uuid[48];
    int64_t memory, busy_until_ms;
};

/* Bring `machine` up to date with the description and, if asked, the live contexts. False if there is no sandbox. */
bool machine_refresh(struct machine *machine, bool with_contexts);
long long machine_used(const struct machine *machine, int device);
bool sandbox_path(char *path, unsigned size, const char *name);
int64_t now_ms(void);

#endif
