// The CSV files of this folder, compiled in so that the program runs from anywhere.
#pragma once

namespace bench {

extern const char* const kScoredLayers;  // layers.csv
extern const char* const kMoreLayers;    // more_layers.csv
extern const char* const kPeerTimes;     // h100_peer_times.csv

}  // namespace bench
