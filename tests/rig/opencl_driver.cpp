// An OpenCL driver that lists the same GPUs and runs nothing. The real OpenCL loader opens it through OCL_ICD_VENDORS.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>

#include <cstring>

#include "gpus.h"

namespace {

cl_icd_dispatch table;
cl_icd_dispatch *the_platform = &table;
std::vector<Gpu> gpus = chosen_gpus();

cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *size_out) {
    if (size_out) *size_out = size;
    if (out && room < size) return CL_INVALID_VALUE;
    if (out) std::memcpy(out, value, size);
    return CL_SUCCESS;
}

cl_int platform_info(cl_platform_id, cl_platform_info what, size_t room, void *out, size_t *size_out) {
    const char *text = what == CL_PLATFORM_EXTENSIONS ? "cl_khr_icd" : what == CL_PLATFORM_VERSION ? "OpenCL 3.0" : "Simulated";
    return answer(text, std::strlen(text) + 1, room, out, size_out);
}

cl_int list_devices(cl_platform_id, cl_device_type type, cl_uint room, cl_device_id *devices, cl_uint *count) {
    if (!(type & CL_DEVICE_TYPE_GPU) || gpus.empty()) return CL_DEVICE_NOT_FOUND;
    if (count) *count = gpus.size();
    for (cl_uint index = 0; index < room && index < gpus.size(); index++) {
        gpus[index].dispatch = &table;
        devices[index] = reinterpret_cast<cl_device_id>(&gpus[index]);
    }
    return CL_SUCCESS;
}

cl_int device_info(cl_device_id, cl_device_info what, size_t room, void *out, size_t *size_out) {
    cl_uint intel = 0x8086;
    std::string version = "26.31." + setting("RIG_DRIVER_BUILD", "39395");
    if (what == CL_DEVICE_VENDOR_ID) return answer(&intel, sizeof intel, room, out, size_out);
    if (what == CL_DRIVER_VERSION) return answer(version.c_str(), version.size() + 1, room, out, size_out);
    return CL_INVALID_VALUE;
}

cl_int list_platforms(cl_uint room, cl_platform_id *platforms, cl_uint *count) {
    table.clGetPlatformInfo = platform_info;
    table.clGetDeviceIDs = list_devices;
    table.clGetDeviceInfo = device_info;
    if (count) *count = 1;
    if (room) *platforms = reinterpret_cast<cl_platform_id>(&the_platform);
    return CL_SUCCESS;
}

}  // namespace

extern "C" void *clGetExtensionFunctionAddress(const char *name) {
    if (!std::strcmp(name, "clIcdGetPlatformIDsKHR")) return reinterpret_cast<void *>(list_platforms);
    return std::strcmp(name, "clGetPlatformInfo") ? nullptr : reinterpret_cast<void *>(platform_info);
}
