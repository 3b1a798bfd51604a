package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"strconv"
	"unicode/utf8"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/kv/ops"
)

// A record is a key as one line of JSON.
type record struct {
	Key         *string         `json:"key,omitempty"`
	KeyBase64   *[]byte         `json:"key_base64,omitempty"`
	Value       *string         `json:"value,omitempty"`
	ValueBase64 *[]byte         `json:"value_base64,omitempty"`
	Version     uint64          `json:"version,omitempty"`
	Expires     json.RawMessage `json:"expires,omitempty"`
}

func newRecord(e ops.Entry, withValue bool) record {
	r := record{Version: e.Version}
	if e.Expires != 0 {
		r.Expires = strconv.AppendInt(nil, e.Expires, 10)
	}
	r.Key, r.KeyBase64 = apiconv.TextOrBase64(e.Key)
	if withValue {
		r.Value, r.ValueBase64 = apiconv.TextOrBase64(e.Value)
	}
	return r
}

// parseRecord refuses whatever it would otherwise have to guess at or alter.
func parseRecord(line []byte) (e ops.Entry, err error) {
	if !utf8.Valid(line) || hasLoneSurrogate(line) {
		return e, errors.New("the text is not valid Unicode: save the file as UTF-8, and use key_base64 or value_base64 for other bytes")
	}
	var r record
	dec := json.NewDecoder(bytes.NewReader(line))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&r); err != nil {
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" && wrong.Field != "version" {
			return e, fmt.Errorf("%q must be a string, not a JSON %s", wrong.Field, wrong.Value)
		}
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return e, errors.New("the object does not end on its line: the file is cut short, or needs one object a line, as 'jq -c .' writes them")
		}
		return e, fmt.Errorf(`want one {"key":…,"value":…} object a line: %w`, err)
	}
	if _, err := dec.Token(); err != io.EOF {
		return e, errors.New("something follows the object: write one a line")
	}
	if e.Key, err = oneOf("key", r.Key, r.KeyBase64); err != nil {
		return e, err
	}
	if e.Value, err = oneOf("value", r.Value, r.ValueBase64); err != nil {
		return e, err
	}
	e.Expires, err = parseExpires(r.Expires)
	return e, err
}

var errExpires = errors.New(`"expires" must be a whole number of Unix milliseconds`)

// parseExpires also takes a whole number that a tool has rewritten as a float, or
// as a string.
func parseExpires(raw json.RawMessage) (int64, error) {
	n := json.Number("0")
	if raw != nil && json.Unmarshal(raw, &n) != nil {
		return 0, errExpires
	}
	if millis, err := n.Int64(); err == nil && millis >= 0 {
		return millis, nil
	}
	if millis, err := n.Float64(); err == nil && millis >= 0 && millis < 1<<53 && millis == math.Trunc(millis) {
		return int64(millis), nil
	}
	return 0, errExpires
}

func oneOf(field string, text *string, data *[]byte) ([]byte, error) {
	switch {
	case text != nil && data != nil:
		return nil, fmt.Errorf("both %q and %q are given", field, field+"_base64")
	case text != nil:
		return []byte(*text), nil
	case data != nil:
		return *data, nil
	}
	return nil, fmt.Errorf("%q is missing or null", field)
}

// escape matches an escaped backslash, a surrogate pair, or a lone surrogate.
var escape = regexp.MustCompile(`\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u[dD][89a-fA-F]..`)

// hasLoneSurrogate finds what encoding/json would silently turn into U+FFFD.
func hasLoneSurrogate(line []byte) bool {
	if !bytes.Contains(line, []byte(`\ud`)) && !bytes.Contains(line, []byte(`\uD`)) {
		return false
	}
	for _, match := range escape.FindAll(line, -1) {
		if len(match) == len(`\ud800`) {
			return true
		}
	}
	return false
}
