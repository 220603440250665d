// Two threads each build, sort and drop an index of strings, over and over.
#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <vector>

static size_t build(unsigned seed) {
    std::map<std::string, std::vector<std::string>> index;
    for (int word = 0; word < 20000; word++) {
        seed = seed * 1664525 + 1013904223;
        index["a-key-too-long-to-be-inline-" + std::to_string(seed >> 20)].push_back(std::string(20 + seed % 60, 'a' + seed % 26));
    }
    for (auto &[key, values] : index) std::sort(values.begin(), values.end());
    return index.size();
}

int main(int count, char **arguments) {
    const unsigned rounds = count > 1 ? std::stoul(arguments[1]) : 50;
    auto work = [=] {
        for (unsigned round = 0; round < rounds; round++) build(round);
    };
    std::thread other(work);
    work();
    other.join();
}
