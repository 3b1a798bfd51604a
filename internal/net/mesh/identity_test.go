package mesh

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

func TestIdentityAndEpochSurviveAPowerCut(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.node("a", Config{}).joined()
		id, cluster := a.ID(), a.ClusterID()
		for epoch := uint64(1); epoch < 10; epoch++ {
			if a.ID() != id || a.ClusterID() != cluster || a.Epoch() != epoch || a.Fresh() != (epoch == 1) {
				t.Fatalf("boot %d: id %v, cluster %x, epoch %d, fresh %v", epoch, a.ID(), a.ClusterID(), a.Epoch(), a.Fresh())
			}
			a.stop()
			a.disk.Crash(rand.New(rand.NewPCG(epoch, 0)))
			w.must(a.open())
		}
	})
}

func TestBadIdentityFileIsRefusedAndKept(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.node("a", Config{}).joined()
		a.stop()
		path := a.cfg.identityPath()
		good, err := vfs.ReadFile(a.disk, path)
		w.must(err)
		refused := func(data []byte, text string) {

			w.must(vfs.WriteAtomic(a.disk, path, data))
			wantError(w, a.open(), nil, text)
			if after, _ := vfs.ReadFile(a.disk, path); !bytes.Equal(after, data) {
				w.Fatal("the file was changed")
			}
		}
		for i := range good {
			flipped := slices.Clone(good)
			flipped[i] ^= 0x10
			refused(flipped, "join the cluster again from an empty directory")
			refused(good[:i], path+" is damaged")
		}
		newer := slices.Clone(good[:len(good)-4])
		newer[11] = 9
		refused(binary.BigEndian.AppendUint32(newer, crc32.Checksum(newer, castagnoli)), "newer release, in format 9")
		a.cfg.Name = "b"
		refused(good, `belongs to host "a", not "b"`)
	})
}

func TestBadConfigIsRefusedBeforeAnythingIsStored(t *testing.T) {
	many := map[string]string{}
	for i := range maxFounders + 1 {
		many[fmt.Sprint(i)] = fmt.Sprint(i)
	}
	for _, c := range []struct {
		name string
		cfg  Config
		want string
	}{
		{"", Config{}, "needs a name"},
		{strings.Repeat("é", 32), Config{}, "limit of 63"},
		{"a,b", Config{}, "comma"},
		{"a=b", Config{}, "comma"},
		{"a\n", Config{}, "printable"},
		{"\xff", Config{}, "printable"},
		{"a", Config{Labels: many}, "limit of 32"},
		{"a", Config{Labels: map[string]string{"k": strings.Repeat("v", maxLabelBytes)}}, "limit of 2048"},
		{"a", Config{Labels: map[string]string{"": "v"}}, "needs a key"},
		{"a", Config{Labels: map[string]string{"k": "\xff"}}, "not UTF-8"},
		{"a", Config{Labels: map[string]string{"k": "a\nb"}}, "control character U+000A"},
		{"a", Config{Labels: map[string]string{"k\u202e": "v"}}, "control character U+202E"},
		{"a", Config{Timeout: -1}, "negative"},
		{"a", Config{Advertise: "[::]:7600"}, "give an address to advertise"},
		{"a", founders("b", "c"), "not among the founders"},
		{"a", founders("a", "b\x00"), "printable"},
		{"0", Config{Founders: many}, "limit of 128"},
		{"a", Config{Founders: map[string]string{"a": "x", "b": "x"}}, "same address"},
		{"a", through(""), "empty"},
	} {
		inWorld(t, func(w *world) {
			n := w.node(c.name, c.cfg).at("here")
			wantError(w, n.open(), nil, c.want)
			if n.disk.Used() != 0 {
				w.Fatal("something was stored")
			}
		})
	}
}

func TestLabelsTakeTextAsPeopleWriteIt(t *testing.T) {
	for _, zone := range []string{"Zürich\u00a01", "東京\u3000a", "می\u200cخ", "👩\u200d💻"} {
		if err := checkLabels(map[string]string{"zone": zone}); err != nil {
			t.Error(err)
		}
	}
}

func TestWildcardAddressGivesWay(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.node("a", Config{Founders: map[string]string{"a": "a.example:7600"}}).at("0.0.0.0:7600")
		for range 2 {
			if got := a.joined().Members()[0].Addr; got != "a.example:7600" {
				t.Fatalf("advertised %q", got)
			}
			a.stop()
			a.cfg.Founders = nil
		}
	})
}
