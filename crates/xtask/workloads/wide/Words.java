// Counts and ranks made-up words with streams, on two threads.
import java.util.*;
import java.util.stream.*;

public class Words {
    public static void main(String[] arguments) {
        long total = IntStream.range(0, 60).parallel().mapToLong(Words::round).sum();
        System.out.println(total);
    }

    static long round(int seed) {
        var counts = new Random(seed).ints(200_000, 0, 50_000)
            .mapToObj(number -> String.format("word-%x", number))
            .collect(Collectors.groupingBy(word -> word, TreeMap::new, Collectors.counting()));
        return counts.values().stream().sorted(Comparator.reverseOrder()).limit(100).mapToLong(count -> count).sum();
    }
}
