// Package textfile reads files that people write in editors.
package textfile

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r as UTF-8, obeying and dropping a byte order mark. Without
// one the bytes pass unchanged.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Read reads a whole file through [NewReader], and refuses more than maxBytes.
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
