package redis

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/rafthost/raft-host/kv/ops"
)

// limits bound one command.
type limits struct{ args, bytes int }

var (
	// userLimits are above the store's, so that a value a little too large costs
	// an error and not the connection.
	userLimits            = limits{args: 2*ops.MaxOps + 1, bytes: 16 << 20}
	unauthenticatedLimits = limits{args: 10, bytes: 16 << 10}
)

const (
	maxInlineBytes = 64 << 10
	maxHeaderBytes = len("*-9223372036854775808\r\n")
)

var errIncomplete = errors.New("the command is incomplete")

// After a protocol error the start of the next command is unknown.
func protocolError(format string, args ...any) error {
	return replyError("ERR Protocol error: " + fmt.Sprintf(format, args...))
}

// A parser finds commands. It keeps its place in an incomplete one, so that the
// work is linear however the bytes arrive, and it allocates nothing on the word
// of a declared length.
type parser struct {
	// checked is how many of the command's bytes are known to be good, and missing
	// how many of its arguments come after them.
	checked, missing int
	// declared is where the last argument whose length is known ends.
	declared int
}

// next parses the command at the start of input, appends its arguments to args,
// and returns its size. The arguments may alias input, and there may be none.
// After errIncomplete, the next call must have the same input and perhaps more.
func (p *parser) next(input []byte, lim limits, args [][]byte) (_ [][]byte, size int, err error) {
	switch {
	case len(input) == 0:
		return args, 0, errIncomplete
	case input[0] != '*':
		return p.inline(input, lim, args)
	}
	if err := p.check(input, lim); err != nil {
		return args, 0, err
	}
	size, *p = p.checked, parser{}
	_, at, _ := header(input) // check has read every header
	for at < size {
		n, skip, _ := header(input[at:])
		end := at + skip + int(n)
		args, at = append(args, input[at+skip:end:end]), end+len("\r\n")
	}
	return args, size, nil
}

func (p *parser) check(input []byte, lim limits) error {
	if p.checked == 0 {
		n, size, err := header(input)
		if err != nil {
			return err
		}
		if n > int64(lim.args) {
			return protocolError("the command has %d arguments, and the limit is %d", n, lim.args)
		}
		p.checked, p.missing = size, int(max(n, 0))
	}
	for ; p.missing > 0; p.missing-- {
		rest := input[p.checked:]
		if len(rest) > 0 && rest[0] != '$' {
			return protocolError("expected '$', got %q", rest[0])
		}
		n, size, err := header(rest)
		switch {
		case err != nil:
			return err
		case n < 0:
			return protocolError("invalid bulk length")
		case n > int64(lim.bytes-p.checked-size-len("\r\n")):
			return protocolError("the command is over the limit of %d bytes", lim.bytes)
		}
		if size += int(n) + len("\r\n"); len(rest) < size {
			p.declared = p.checked + size
			return errIncomplete
		}
		if string(rest[size-2:size]) != "\r\n" {
			return protocolError("an argument is longer than its declared length")
		}
		p.checked += size
	}
	return nil
}

// header reads a line of one type byte and a number.
func header(input []byte) (n int64, size int, err error) {
	end := bytes.IndexByte(input[:min(len(input), maxHeaderBytes)], '\n')
	if end < 0 && len(input) < maxHeaderBytes {
		return 0, 0, errIncomplete
	}
	if end > 1 && input[end-1] == '\r' {
		if n, ok := parseInt(input[1 : end-1]); ok {
			return n, end + 1, nil
		}
	}
	if input[0] == '*' {
		return 0, 0, protocolError("invalid multibulk length")
	}
	return 0, 0, protocolError("invalid bulk length")
}

// parseInt takes only a number's shortest form, as Redis does.
func parseInt(text []byte) (int64, bool) {
	if len(text) == 0 || len(text) > len("-9223372036854775808") {
		return 0, false
	}
	if digits := bytes.TrimPrefix(text, []byte("-")); len(digits) == 0 || digits[0] == '+' || digits[0] == '0' && len(text) > 1 {
		return 0, false
	}
	n, err := strconv.ParseInt(string(text), 10, 64)
	return n, err == nil
}

// inline parses a line of words, as typed into a terminal.
func (p *parser) inline(input []byte, lim limits, args [][]byte) (_ [][]byte, size int, err error) {
	limit := min(lim.bytes, maxInlineBytes)
	input, p.checked = input[:min(len(input), limit)], min(p.checked, limit) // the limits may have shrunk
	end := bytes.IndexByte(input[p.checked:], '\n')
	switch {
	case end < 0 && len(input) == limit:
		return args, 0, protocolError("too big inline request")
	case end < 0:
		p.checked = len(input)
		return args, 0, errIncomplete
	}
	size, *p = p.checked+end+1, parser{}
	words := args
	for line := input[:size]; ; {
		if line = bytes.TrimLeft(line, spaces); len(line) == 0 {
			return words, size, nil
		}
		if len(words)-len(args) == lim.args {
			return args, 0, protocolError("the command has over %d arguments", lim.args)
		}
		word, rest, ok := cutWord(line)
		if !ok {
			return args, 0, protocolError("unbalanced quotes in request")
		}
		words, line = append(words, word), rest
	}
}

const spaces = " \t\r\n\v\f"

// cutWord takes the first word off a line that ends in a newline.
func cutWord(line []byte) (word, rest []byte, ok bool) {
	start := bytes.IndexAny(line, spaces+`"'`)
	word, quote := line[:start:start], line[start]
	if quote != '"' && quote != '\'' {
		return word, line[start:], true
	}
	for rest = line[start+1:]; len(rest) > 1; {
		b, size := rest[0], 1
		switch {
		case b == quote:
			return word, rest[1:], strings.IndexByte(spaces, rest[1]) >= 0
		case b == '\\' && (quote == '"' || rest[1] == '\''):
			b, size = unescape(rest)
		}
		word, rest = append(word, b), rest[size:]
	}
	return nil, nil, false
}

// unescape reads a backslash and what follows it.
func unescape(text []byte) (b byte, size int) {
	if text[1] == 'x' && len(text) >= 4 {
		if decoded, err := hex.AppendDecode(nil, text[2:4]); err == nil {
			return decoded[0], 4
		}
	}
	if i := strings.IndexByte("nrtba", text[1]); i >= 0 {
		return "\n\r\t\b\a"[i], 2
	}
	return text[1], 2
}
