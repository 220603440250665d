#include <algorithm>
#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <vector>

namespace {
struct Shape {
    virtual ~Shape() = default;
    virtual double area() const = 0;
};
template <int Sides> struct Polygon : Shape {
    double side;
    explicit Polygon(double side) : side(side) {}
    double area() const override { return Sides * side * side / 4; }
};
}

int main(int count, char **arguments) {
    std::vector<std::unique_ptr<Shape>> shapes;
    std::map<std::string, double> areas;
    for (int index = 0; index < count; index++) {
        shapes.push_back(std::make_unique<Polygon<3>>(index));
        shapes.push_back(std::make_unique<Polygon<5>>(count - index));
    }
    std::stable_sort(shapes.begin(), shapes.end(), [](auto &a, auto &b) { return a->area() < b->area(); });
    for (auto &shape : shapes) {
        std::ostringstream name;
        name << arguments[0] << shape->area();
        areas[name.str()] += shape->area();
    }
    std::cout << areas.size();
}
