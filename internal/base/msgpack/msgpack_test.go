package msgpack

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

// pair uses go-msgpack's own hook for encoding.
type pair struct{ A, B int }

func (p *pair) CodecEncodeSelf(e *codec.Encoder) { e.MustEncode(p.A*100 + p.B) }

func (p *pair) CodecDecodeSelf(d *codec.Decoder) {
	var n int
	d.MustDecode(&n)
	p.A, p.B = n/100, n%100
}

func TestTypesWithTheLibrarysHooksKeepTheirEncoding(t *testing.T) {
	in := map[string]pair{"a": {1, 2}}
	var out map[string]pair
	data, err := Append(nil, &in)
	if err != nil || !bytes.Equal(data, []byte("\x81\xa1a\x66")) || DecodeStrict(data, &out) != nil || !reflect.DeepEqual(in, out) {
		t.Errorf("%v became %x and %v: %v", in, data, out, err)
	}
}

type order struct {
	Item   string
	Count  int
	Tags   []string
	Prices map[string]float64
}

func BenchmarkEncode(b *testing.B) {
	v := order{"pear", 3, []string{"ripe", "green"}, map[string]float64{"eur": 1.5, "usd": 1.75}}
	b.Run("here", func(b *testing.B) {
		for b.Loop() {
			_, _ = Append(make([]byte, 0, 64), &v)
		}
	})
	b.Run("go-msgpack", func(b *testing.B) {
		e := codec.NewEncoderBytes(new([]byte), &lenient.handle)
		for b.Loop() {
			var data []byte
			e.ResetBytes(&data)
			e.MustEncode(&v)
		}
	})
}
