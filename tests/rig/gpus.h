// The GPUs that the fake drivers can pose as. PCI ids and IP versions are the real cards'; the rest is made up.
// RIG_GPUS picks them, in order: "uhd770,b580".
#pragma once
#include <cstdint>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

constexpr uint64_t GiB = 1ull << 30;
constexpr uint64_t CAPPED = 4 * GiB - 8192;

constexpr uint32_t ip(uint32_t major, uint32_t minor, uint32_t revision) { return major << 22 | minor << 14 | revision; }

struct Gpu {
    void *dispatch;  // both loaders keep the first word of a handle for themselves
    const char *key, *name;
    uint32_t pci_id, ip_version;
    bool integrated, fp64;
    uint64_t memory, largest_allocation;
};

const Gpu CATALOGUE[] = {
    {nullptr, "b580", "Simulated Intel(R) Arc(TM) B580 Graphics", 0xE20B, ip(20, 1, 0), false, true, 12 * GiB, 12 * GiB},
    {nullptr, "a770", "Simulated Intel(R) Arc(TM) A770 Graphics", 0x56A0, ip(12, 55, 8), false, false, 16 * GiB, CAPPED},
    {nullptr, "uhd770", "Simulated Intel(R) UHD Graphics 770", 0xA780, ip(12, 2, 0), true, false, 24 * GiB, CAPPED},
    {nullptr, "mtl", "Simulated Intel(R) Arc(TM) Graphics", 0x7D55, ip(12, 71, 4), true, true, 16 * GiB, CAPPED},
    {nullptr, "lnl", "Simulated Intel(R) Arc(TM) 140V GPU", 0x64A0, ip(20, 4, 4), true, true, 16 * GiB, 16 * GiB},
};

static std::string setting(const char *name, const char *otherwise = "") {
    const char *value = std::getenv(name);
    return value ? value : otherwise;
}

static std::vector<Gpu> chosen_gpus() {
    std::vector<Gpu> chosen;
    std::istringstream keys(setting("RIG_GPUS"));
    for (std::string key; std::getline(keys, key, ',');)
        for (const Gpu &gpu : CATALOGUE)
            if (key == gpu.key) chosen.push_back(gpu);
    return chosen;
}
