target_sources(evenmoe PRIVATE absent.cpp)
