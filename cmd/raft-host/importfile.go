package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"github.com/rafthost/raft-host/internal/base/textfile"
)

// splitRecords returns the texts of an import's records, each valid until the next,
// and the word for one. The input is JSON Lines, whose blank lines give empty
// texts so that the count is the line's number, or else one JSON array.
func splitRecords(r io.Reader, maxBytes int) (unit string, texts iter.Seq2[[]byte, error]) {
	in := bufio.NewReader(textfile.NewReader(r))
	for n := 1; ; n++ {
		// Peek forgets an error once it has returned it.
		head, err := in.Peek(n)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
			return "line", func(yield func([]byte, error) bool) { yield(nil, err) }
		}
		if head = bytes.TrimSpace(head); string(head) == "[" {
			return "item", arrayItems(in, int64(maxBytes))
		} else if len(head) > 0 || err != nil {
			return "line", textfile.Lines(in, maxBytes)
		}
	}
}

// arrayItems holds one item in memory at a time.
func arrayItems(r io.Reader, maxBytes int64) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		in := &io.LimitedReader{R: r, N: maxBytes}
		dec := json.NewDecoder(in)
		var item json.RawMessage
		_, err := dec.Token()
		for err == nil && dec.More() {
			in.N = maxBytes
			if err = dec.Decode(&item); err == nil && !yield(item, nil) {
				return
			}
		}
		if err == nil {
			_, err = dec.Token()
		}
		switch {
		case err == nil:
			if _, err := dec.Token(); !errors.Is(err, io.EOF) {
				yield(nil, errors.New(`something follows the array: write one array, or one {"key":…,"value":…} object a line`))
			}
		case in.N == 0:
			yield(nil, fmt.Errorf("the item is over the limit of %d bytes", maxBytes))
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			yield(nil, errors.New("the file ends before its array does"))
		default:
			yield(nil, err)
		}
	}
}

// checkExpiryUnit refuses a time that makes sense only in another unit than
// milliseconds. Stored, it would delete the key at once, or never.
func checkExpiryUnit(expires int64) error {
	const year1973, year2020, year2100 = 100_000_000_000, 1_577_836_800_000, 4_102_444_800_000
	var unit string
	switch {
	case expires > 0 && expires < year1973:
		unit = "seconds, or a time to live"
	case expires/1e3 >= year2020 && expires/1e3 < year2100:
		unit = "microseconds"
	case expires/1e6 >= year2020 && expires/1e6 < year2100:
		unit = "nanoseconds"
	default:
		return nil
	}
	return fmt.Errorf(`"expires" must be in Unix milliseconds, and %d would be in the year %d, so it seems to be %s (--any-expiry takes it as it is)`,
		expires, time.UnixMilli(expires).UTC().Year(), unit)
}
