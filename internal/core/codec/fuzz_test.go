package codec

import (
	"bytes"
	"errors"
	"testing"
)

// fuzzDecoder checks that input is either refused as malformed, or gives a value
// that can be written and read again unchanged.
func fuzzDecoder[T any](f *testing.F, sample func(sampler) T, encode func(T) []byte, decode func([]byte) (T, error)) {
	for seed := range uint64(8) {
		f.Add(encode(sample(newSampler(seed))))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		first, err := decode(input)
		if errors.Is(err, ErrMalformed) {
			return
		} else if err != nil {
			t.Fatalf("%v is no ErrMalformed", err)
		}
		written := encode(first)
		if second, err := decode(written); err != nil || !bytes.Equal(encode(second), written) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}

func FuzzFrame(f *testing.F) {
	fuzzDecoder(f, func(s sampler) *Frame { frame, _ := s.frame(); return frame }, encodeFrame, decodeFrame)
}

func FuzzRecords(f *testing.F) {
	fuzzDecoder(f, func(s sampler) []Record { records, _ := several(s, s.record); return records }, encodeBatch, decodeBatch)
}

func FuzzCommands(f *testing.F) {
	fuzzDecoder(f, sampler.commands,
		func(commands []Command) []byte { return AppendCommands(nil, 1, commands) },
		func(b []byte) ([]Command, error) { commands, _, err := DecodeCommands(nil, b); return commands, err })
}
