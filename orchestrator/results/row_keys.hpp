// The optional keys of a row, which the reader, the writer and the CSV form share.
#pragma once

#include <array>

#include "orchestrator/results/results.hpp"

namespace shardprof::row_keys {

template <typename Owner, typename Value>
struct Key {
  const char* name;
  Value Owner::* field;
};
using Seconds = Key<Row, std::optional<double>>;
using Count = Key<Row, std::optional<std::uint64_t>>;
using SampleList = Key<Samples, std::vector<double>>;

constexpr std::array parts{Seconds{"compute_time", &Row::compute_s},
                           Seconds{"copy_in_time", &Row::copy_in_s},
                           Seconds{"copy_out_time", &Row::copy_out_s}};
constexpr std::array queued{Seconds{"launch_time", &Row::launch_s},
                            Seconds{"device_time", &Row::device_s}};
constexpr std::array peaks{Count{"peak_bytes", &Row::peak_bytes},
                           Count{"peak_rss_bytes", &Row::peak_rss_bytes},
                           Count{"device_weights_bytes", &Row::device_weights_bytes},
                           Count{"device_peak_bytes", &Row::device_peak_bytes}};
constexpr std::array reserved{Count{"device_packed_bytes", &Row::device_packed_bytes},
                              Count{"device_reserved_bytes", &Row::device_reserved_bytes},
                              Count{"device_library_bytes", &Row::device_library_bytes}};
constexpr std::array overhead{Count{"overhead_bytes", &Row::overhead_bytes}};
constexpr std::array transfers{Count{"bytes_in", &Row::bytes_in},
                               Count{"bytes_out", &Row::bytes_out}};
constexpr std::array start_up{Seconds{"load_time", &Row::load_s},
                              Seconds{"first_pass_time", &Row::first_pass_s}};
constexpr std::array warm_up{Count{"warmup_passes", &Row::warmup_passes}};

/// Within `timing`, or a failure.
constexpr std::array samples{SampleList{"samples", &Samples::total_s},
                             SampleList{"compute_samples", &Samples::compute_s},
                             SampleList{"copy_in_samples", &Samples::copy_in_s},
                             SampleList{"copy_out_samples", &Samples::copy_out_s},
                             SampleList{"launch_samples", &Samples::launch_s},
                             SampleList{"device_samples", &Samples::device_s}};

}  // namespace shardprof::row_keys
