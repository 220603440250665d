# Turns the comments of a standard library into HTML with RDoc, and pretty-prints YAML, until it is killed.
require "pp"
require "rdoc"
require "yaml"

comments = File.read($LOAD_PATH.resolve_feature_path("optparse")[1], encoding: "utf-8").scan(/^\s*# ?(.*\n)/).join
records = (1..100).map { |n| { "id" => n, "parts" => ["x", n * 1.5, { "name" => "part #{n}" }] } }
$stdout.sync = true
puts "ready"
loop do
  RDoc::Markup::ToHtml.new(RDoc::Options.new).convert(comments)
  PP.pp(YAML.load(YAML.dump(records)), +"")
end
