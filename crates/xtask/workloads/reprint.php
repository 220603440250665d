<?php
// Parses Debian's PHP-Parser with itself, resolves its names, and prints it again.
const SOURCE = '/usr/share/php/PhpParser';
require SOURCE . '/autoload.php';

$parser = (new PhpParser\ParserFactory)->create(PhpParser\ParserFactory::PREFER_PHP7);
$printer = new PhpParser\PrettyPrinter\Standard;
$traverser = new PhpParser\NodeTraverser;
$traverser->addVisitor(new PhpParser\NodeVisitor\NameResolver);
$files = new RegexIterator(new RecursiveIteratorIterator(new RecursiveDirectoryIterator(SOURCE)), '/\.php$/');
for ($pass = 0; $pass < 8; $pass++) {
    foreach ($files as $file) {
        $printer->prettyPrintFile($traverser->traverse($parser->parse(file_get_contents($file))));
    }
}
