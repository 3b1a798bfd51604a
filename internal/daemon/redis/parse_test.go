package redis

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
)

// parseAll feeds input in pieces of a size, and returns the commands and the error that ended them.
func parseAll(input []byte, piece int, lim limits) (parsed [][]string, err error) {
	var p parser
	for start, end := 0, 0; ; {
		args, size, err := p.next(input[start:end:end], lim, nil)
		if errors.Is(err, errIncomplete) && end < len(input) {
			end = min(end+piece, len(input))
			continue
		} else if err != nil {
			return parsed, err
		}
		words := []string{}
		for _, arg := range args {
			words = append(words, string(arg))
		}
		parsed, start = append(parsed, words), start+size
	}
}

var parserCases = map[string]string{
	"*2\r\n$3\r\nGET\r\n$0\r\n\r\n":             `[["GET" ""]] the command is incomplete`,
	"*1\r\n$4\r\na\r\nb\r\nPING\n":              `[["a\r\nb"] ["PING"]]`,
	"*0\r\n*-1\r\n\r\n":                         `[[] [] []]`,
	` set  "a b\x41\n\"\xZ" 'c\'\n' x""` + "\n": `[["set" "a bA\n\"xZ" "c'\\n" "x"]]`,
	"get \"a\n":                      "unbalanced quotes",
	"get 'a'b\n":                     "unbalanced quotes",
	"*1\r\n:1\r\n":                   `expected '$', got ':'`,
	"*1\r\n*1\r\n":                   `expected '$', got '*'`,
	"*01\r\n":                        "invalid multibulk length",
	"*1\n":                           "invalid multibulk length",
	"*" + strings.Repeat("1", 30):    "invalid multibulk length",
	"*1\r\n$-1\r\n":                  "invalid bulk length",
	"*1\r\n$1\r\nab\r\n":             "longer than its declared length",
	"*11\r\n":                        "the limit is 10",
	"a b c d e f g h i j k\n":        "over 10 arguments",
	"*1\r\n$9223372036854775807\r\n": "over the limit of 200 bytes",

	"*2\r\n$99\r\n" + strings.Repeat("x", 99) + "\r\n$99\r\n": "over the limit of 200 bytes",
	strings.Repeat("x", 200):                                  "too big inline request",
}

var testLimits = limits{args: 10, bytes: 200}

func TestParser(t *testing.T) {
	for input, want := range parserCases {
		parsed, err := parseAll([]byte(input), 1, testLimits)
		if got := fmt.Sprintf("%q %v", parsed, err); !strings.Contains(got, want) {
			t.Errorf("%q gave %s, want %s", input, got, want)
		}
	}
}

func TestLimitsMayShrinkInTheMiddleOfACommand(t *testing.T) {
	var p parser
	line := []byte(strings.Repeat("x", 300))
	if _, _, err := p.next(line, userLimits, nil); !errors.Is(err, errIncomplete) {
		t.Fatal(err)
	}
	if _, _, err := p.next(line, testLimits, nil); err == nil || errors.Is(err, errIncomplete) {
		t.Fatalf("got %v, want a refusal", err)
	}
}

func FuzzParser(f *testing.F) {
	for input := range parserCases {
		f.Add([]byte(input), uint8(3))
	}
	f.Fuzz(func(t *testing.T, input []byte, piece uint8) {
		before := string(input)
		whole, wholeErr := parseAll(input, len(input), testLimits)
		split, splitErr := parseAll(input, int(piece)+1, testLimits)
		if !reflect.DeepEqual(whole, split) || !errors.Is(splitErr, wholeErr) {
			t.Fatalf("whole: %q, %v\nin pieces: %q, %v", whole, wholeErr, split, splitErr)
		}
		if string(input) != before {
			t.Fatal("the parser changed its input")
		}
		var w writer
		for _, words := range whole {
			if len(words) > testLimits.args || len(strings.Join(words, "")) > testLimits.bytes {
				t.Fatalf("%q is over the limits", words)
			}
			w.array(len(words))
			w.strings(words...)
		}
		if again, _ := parseAll(w.buf, len(w.buf), userLimits); !reflect.DeepEqual(again, whole) {
			t.Fatalf("%q came back as %q", whole, again)
		}
	})
}

// FuzzPlanners gives every planner any arguments that its arity allows.
func FuzzPlanners(f *testing.F) {
	for _, line := range []string{"set k v nx get ex 1", "getex k pxat", "expire k -1 gt xx", "msetnx a 1 b", "setrange k -1 v", "ping a b"} {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, line string) {
		var args [][]byte
		for word := range strings.SplitSeq(line, " ") {
			args = append(args, []byte(word))
		}
		cmd, known := lookup(commands, args[0])
		if !known || cmd.plan == nil || !fits(cmd.arity, args) {
			return
		}
		var p plan
		if r, err := cmd.plan(&p, args); err != nil && len(p.ops) > 0 || err == nil && r.write == nil {
			t.Fatalf("%d operations, and the error %v", len(p.ops), err)
		}
		for _, o := range p.ops {
			if o.Kind.Writes() && cmd.flag() != "write" {
				t.Fatalf("%s writes without the role", cmd.name)
			}
		}
	})
}
