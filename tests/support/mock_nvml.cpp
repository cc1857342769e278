// Stands in for NVIDIA's management library, with one device of fixed readings.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = nullptr;
  return index == 0 ? 0 : 2;
}

int nvmlDeviceGetUtilizationRates(void* /*device*/, unsigned* percent) {
  percent[0] = 73;
  percent[1] = 5;
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* /*device*/, unsigned long long* bytes) {
  bytes[0] = 8000;
  bytes[1] = 5000;
  bytes[2] = 3000;
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
