package snapshotstream

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"testing"
	"testing/synctest"

	"github.com/klauspost/compress/s2"
)

func TestOversizedLengthIsRefusedBeforeAllocating(t *testing.T) {
	for k := range 256 {
		_, most := kind(k).payloadBounds()
		for _, length := range []uint32{most + 1, 1<<32 - 1} {
			prefix := encode(nil, kind(k), 0)
			binary.BigEndian.PutUint32(prefix[1:], length)
			d := decoder{from: bytes.NewReader(prefix)}
			if _, err := d.next(); !errors.Is(err, ErrCorrupt) || cap(d.payload) != 0 {
				t.Fatalf("kind %d, length %d: %v, allocated %d", k, length, err, cap(d.payload))
			}
		}
	}
	_, err := decodeChunk(nil, binary.AppendUvarint([]byte{flagCompressed}, 1<<30))
	wantErr(t, err, ErrCorrupt, "a chunk of 1073741824 bytes")
}

func TestLayoutIsStable(t *testing.T) {
	const want = "0700000002000000000000010292fd28ea6e6f"
	if got := hex.EncodeToString(encode(nil, kindEnd, 0x0102, []byte("no"))); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func lastChunk(text string, compress bool) []byte {
	var scratch []byte
	if compress {
		scratch = make([]byte, s2.MaxEncodedLen(chunkBytes))
	}
	digest := sha256.Sum256([]byte(text))
	return chunk{[]byte(text), digest[:]}.encode(nil, scratch, 0)
}

// FuzzDecoder feeds its input to the message decoder and, since a fuzzer cannot
// guess checksums, also straight to the chunk decoder and to a live receiver.
func FuzzDecoder(f *testing.F) {
	f.Add(encode(nil, kindOpen, version, make([]byte, idBytes), []byte("header")))
	f.Add(append(lastChunk("plain", false), encodeEnd(ErrClosed)...))
	f.Add(lastChunk("plain", false)[prefixBytes:])
	f.Add(lastChunk(string(make([]byte, 500)), true)[prefixBytes:])
	f.Add(append([]byte{flagCompressed}, s2.Encode(nil, make([]byte, chunkBytes))...))
	f.Fuzz(func(t *testing.T, input []byte) {
		d := decoder{from: bytes.NewReader(input)}
		for rest := input; ; {
			m, err := d.next()
			if cap(d.payload) > 2*MaxHeaderBytes {
				t.Fatalf("allocated %d bytes", cap(d.payload))
			}
			if err != nil {
				break
			}
			var ok bool
			if rest, ok = bytes.CutPrefix(rest, encode(nil, m.kind, m.number, m.payload)); !ok {
				t.Fatalf("%+v does not encode to what was read", m)
			}
		}
		if len(input) == 0 {
			return
		}
		c, err := decodeChunk(nil, input)
		if len(c.data) > chunkBytes {
			t.Fatalf("decoded %d bytes", len(c.data))
		}
		digest := sha256.Sum256(c.data)
		valid := err == nil && bytes.Equal(c.digest, digest[:])
		if installs(t, encode(nil, kindChunk, 0, input)) != valid {
			t.Fatalf("the receiver disagrees with valid=%v", valid)
		}
	})
}

// installs plays a sender that opens a transfer, sends the given bytes and dies.
func installs(t *testing.T, stream []byte) (installed bool) {
	bubble(t, Config{}, Config{}, func(t *testing.T, r *rig) {
		conn, _ := r.dial(t.Context())
		go func() { _, _ = io.Copy(io.Discard, conn) }()
		_, _ = conn.Write(encode(nil, kindOpen, version, make([]byte, idBytes)))
		synctest.Wait()
		_, _ = conn.Write(stream)
		conn.Close()
		installed = (<-r.got).err == nil
	})
	return installed
}
