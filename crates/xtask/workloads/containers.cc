// One unit of the naming benchmark: templates, inlined deeply, as in a large C++ program.
#include <algorithm>
#include <cstring>
#include <map>
#include <regex>
#include <unordered_map>

int entry(const char *text, const char *pattern) {
    std::map<std::string, std::vector<int>> places;
    std::unordered_map<int, std::string> words;
    const std::regex word(pattern);
    for (std::cregex_iterator at(text, text + strlen(text), word), end; at != end; ++at) {
        places[at->str()].push_back(at->position());
        words[at->position()] = at->format("$&");
    }
    for (auto &[_, list] : places) std::stable_sort(list.rbegin(), list.rend());
    return places.size() + words.size();
}
