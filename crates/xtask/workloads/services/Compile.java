// Compiles a file with javac, until it is killed.
import javax.tools.ToolProvider;

public class Compile {
    public static void main(String[] arguments) {
        for (int round = 0; ; round++) {
            ToolProvider.getSystemJavaCompiler().run(null, null, null, "-d", ".", arguments[0]);
            if (round == 10) System.out.println("ready");
        }
    }
}
