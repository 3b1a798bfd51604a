// Package textfile reads files that people write in editors.
package textfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r with lines that end in LF, obeying and dropping a byte
// order mark. Without one, bytes that are not UTF-8 pass unchanged.
func NewReader(r io.Reader) io.Reader {
	return &lineEnds{r: transform.NewReader(r, unicode.BOMOverride(transform.Nop))}
}

// lineEnds turns CRLF and CR into LF.
type lineEnds struct {
	r       io.Reader
	afterCR bool
}

func (l *lineEnds) Read(p []byte) (int, error) {
	n, err := l.r.Read(p)
	out := p[:0]
	for _, b := range p[:n] {
		if b == '\r' {
			out = append(out, '\n')
		} else if b != '\n' || !l.afterCR {
			out = append(out, b)
		}
		l.afterCR = b == '\r'
	}
	return len(out), err
}

// Clean returns text as Read would give it.
func Clean(text []byte) []byte {
	clean, _ := io.ReadAll(NewReader(bytes.NewReader(text))) // bad encodings are replaced, not refused
	return clean
}

// Read reads a whole file as text, and refuses more than maxBytes.
func Read(name string, maxBytes int) (string, error) {
	f, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(NewReader(f), int64(maxBytes)+1))
	if err != nil {
		return "", err
	}
	if len(text) > maxBytes {
		return "", fmt.Errorf("%s is over the limit of %d bytes", name, maxBytes)
	}
	return string(text), nil
}

// Lines yields each line with its LF, valid until the next. An error ends it, as
// does a line of over maxBytes. Unlike bufio.Scanner, it takes linear time over
// a long line that arrives in small reads.
func Lines(r io.Reader, maxBytes int) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		var line []byte
		for in := bufio.NewReader(NewReader(r)); ; {
			part, err := in.ReadSlice('\n')
			switch line = append(line, part...); {
			case len(line) > maxBytes:
				yield(nil, fmt.Errorf("the line is over the limit of %d bytes", maxBytes))
				return
			case errors.Is(err, bufio.ErrBufferFull):
				continue
			case err != nil && !errors.Is(err, io.EOF):
				yield(nil, err)
				return
			case len(line) == 0 || !yield(line, nil) || err != nil:
				return
			}
			line = line[:0]
		}
	}
}
