# A C++ build of 700 small files: 2,100 processes, most of which live a few milliseconds.
rm -rf units && mkdir units && cd units
for n in $(seq 700); do
    echo "template <int N> struct Sum { static int of(int x) { return Sum<N - 1>::of(x * N) + $n; } };
          template <> struct Sum<0> { static int of(int x) { return x; } };
          int unit$n(int x) { return Sum<9>::of(x); }" >$n.cc
done
make -s -j2 CXXFLAGS=-O2 $(seq -f %g.o 700)
