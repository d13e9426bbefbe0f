// Keeps multiprocessors from a run, as NCCL's kernels do while they wait for another rank.
// `held.py` builds it and preloads it into the trainer, since only kernels of one process run side by side.
//
// HOLD_BLOCKS are held from when the file HOLD_FILE has its first line until it has HOLD_LINES.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>

// No block of a product or of attention fits beside one of this size, and nor does another of these.
constexpr int THREADS = 512, SHARED_BYTES = 120 << 10;

__global__ void hold(const volatile int* released) {
    if (threadIdx.x == 0) {
        while (!*released) __nanosleep(100'000);
    }
    __syncthreads();
}

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "cannot hold multiprocessors: %s\n", cudaGetErrorString(status));
    std::_Exit(1);
}

static void await_lines(const std::string& path, long lines) {
    while (true) {
        std::ifstream file(path);
        if (std::count(std::istreambuf_iterator<char>(file), {}, '\n') >= lines) return;
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
}

static void run(std::string path, int blocks, long lines) {
    await_lines(path, 1);
    int* released;
    cudaStream_t stream;
    check(cudaMallocHost(&released, sizeof *released));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaFuncSetAttribute(hold, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
    *released = 0;
    hold<<<blocks, THREADS, SHARED_BYTES, stream>>>(released);
    check(cudaGetLastError());
    await_lines(path, lines);
    *(volatile int*)released = 1;
}

__attribute__((constructor)) static void start() {
    const char* path = std::getenv("HOLD_FILE");
    if (!path) return;
    std::thread(run, std::string(path), std::atoi(std::getenv("HOLD_BLOCKS")), std::atol(std::getenv("HOLD_LINES")))
        .detach();
    unsetenv("HOLD_FILE");
}
