<?php
// Parses Debian's PHP-Parser with itself, resolves its names, and prints it again, until it is killed.
const SOURCE = '/usr/share/php/PhpParser';
require SOURCE . '/autoload.php';

$parser = (new PhpParser\ParserFactory)->create(PhpParser\ParserFactory::PREFER_PHP7);
$printer = new PhpParser\PrettyPrinter\Standard;
$traverser = new PhpParser\NodeTraverser;
$traverser->addVisitor(new PhpParser\NodeVisitor\NameResolver);
$files = new RegexIterator(new RecursiveIteratorIterator(new RecursiveDirectoryIterator(SOURCE)), '/\.php$/');
echo "ready\n";
while (true) {
    foreach ($files as $file) {
        $printer->prettyPrintFile($traverser->traverse($parser->parse(file_get_contents($file))));
    }
}
