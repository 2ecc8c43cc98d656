// Asks Intel's real SYCL runtime for its Level Zero GPUs, as torch does. One JSON value comes back: a list of each
// GPU's place in RIG_GPUS, or null where the runtime throws.
#include <cstdlib>
#include <string>
#include <sycl/device.hpp>
#include <sycl/platform.hpp>

extern "C" const char *sycl_gpus() {
    static std::string places;
    setenv("OCL_ICD_VENDORS", "none.icd", 1);  // the fake OpenCL driver answers too little for SYCL
    try {
        for (const auto &platform : sycl::platform::get_platforms())
            if (platform.get_backend() == sycl::backend::ext_oneapi_level_zero)
                for (const auto &gpu : platform.get_devices(sycl::info::device_type::gpu))
                    places += (places.empty() ? "" : ",") + std::to_string(gpu.get_info<sycl::ext::intel::info::device::uuid>()[0] - 1);
    } catch (const std::exception &) {
        return "null";
    }
    places = "[" + places + "]";
    return places.c_str();
}
