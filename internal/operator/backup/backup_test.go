package backup

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
)

const middle = ops.Slots / 2

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// dumpOf spells out a dump of one key as docs/store.md describes it.
func dumpOf(first, last int, key string) []byte {
	var state, dump []byte
	for _, n := range []int{first, last, 1, 7, 0, 1000} {
		state = binary.AppendUvarint(state, uint64(n))
	}
	stored := append(binary.BigEndian.AppendUint16([]byte("d"), uint16(ops.Slot([]byte(key)))), key...)
	for _, part := range [][]byte{[]byte("RHKV\x01"), state, stored, []byte("\x07\x00value"), nil, nil} {
		dump = append(binary.AppendUvarint(dump, uint64(len(part))), part...)
	}
	return dump
}

var dumps = map[int][]byte{0: dumpOf(0, middle-1, "b"), middle: dumpOf(middle, ops.Slots-1, "a")}

// twoShards gives each dump at the second attempt, after a longer one that broke off.
func twoShards(slot int, restart func() (io.Writer, error)) (shard, index uint64, err error) {
	for _, data := range [][]byte{make([]byte, 500), dumps[slot]} {
		w, err := restart()
		if err == nil {
			_, err = w.Write(data)
		}
		if err != nil {
			return 0, 0, err
		}
	}
	return uint64(slot + 1), 9, nil
}

func write(t testing.TB) (dir string) {
	dir = filepath.Join(t.TempDir(), "new", "backup")
	_, err := Write(dir, "cluster", twoShards, func(File) {})
	must(t, err)
	return dir
}

func edit(t *testing.T, path, from, to string) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil || !bytes.Contains(data, []byte(from)) {
		t.Fatalf("%s has no %q: %v", path, from, err)
	}
	must(t, os.WriteFile(path, bytes.ReplaceAll(data, []byte(from), []byte(to)), 0o600))
}

func TestABackupReadsBackEvenThroughAnEditor(t *testing.T) {
	dir := write(t)
	edit(t, filepath.Join(dir, manifestName), "\n", "\r\n")
	edit(t, filepath.Join(dir, manifestName), "{\r\n  \"format", "\ufeff{\r\n  \"format")
	m, err := Check(dir)
	must(t, err)
	var parts [][]byte
	must(t, m.Read(dir, func(part []byte, _ int) error { parts = append(parts, part); return nil }))
	if keys, _ := m.Totals(); keys != 2 || len(parts) != 2 || !bytes.Equal(parts[0], dumps[0]) || !bytes.Equal(parts[1], dumps[middle]) {
		t.Fatalf("%+v has the parts %q", m, parts)
	}
	if _, err := Write(dir, "cluster", twoShards, func(File) {}); err == nil || !strings.Contains(err.Error(), "not empty") {
		t.Fatalf("a second backup in one folder gave %v", err)
	}
}

func TestDamageToAnyByteOfADumpIsRefused(t *testing.T) {
	dir := write(t)
	path, sound := pathOf(dir, middle), dumps[middle]
	for i := range sound {
		flipped := bytes.Clone(sound)
		flipped[i] ^= 1
		for _, damaged := range [][]byte{flipped, sound[:i], append(bytes.Clone(sound), sound[i:]...)} {
			must(t, os.WriteFile(path, damaged, 0o600))
			if _, err := Check(dir); err == nil || !strings.Contains(err.Error(), path) {
				t.Fatalf("%q gave %v", damaged, err)
			}
		}
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	const upper = "slot-08192.dump"
	for _, c := range []struct{ file, from, to, want string }{
		{manifestName, "", "", "no manifest.json"},
		{upper, "", "", upper},
		{manifestName, `"format": 1,`, `"format": 2, "files": {},`, "has format 2, and this release reads 1"},
		{upper, "RHKV\x01", "RHKV\x02", "has format 2, and this release reads 1"},
		{manifestName, "]\n}", "", "damaged"},
		{manifestName, `"files"`, `"none"`, "no file for slot 0"},
		{manifestName, `"first_slot": 8192`, `"first_slot": 8193`, "where slot 8192 should come"},
		{manifestName, `"last_slot": 16383`, `"last_slot": 16000`, "no file for slot 16001"},
		{manifestName, `"keys": 1`, `"keys": 2`, "does not match"},
	} {
		dir := write(t)
		if path := filepath.Join(dir, c.file); c.from == "" {
			must(t, os.Remove(path))
		} else {
			edit(t, path, c.from, c.to)
		}
		if _, err := Check(dir); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v gave %v", c, err)
		}
	}
}

func TestAnInterruptedBackupIsRefused(t *testing.T) {
	dir, lost := t.TempDir(), errors.New("connection lost")
	_, err := Write(dir, "cluster", func(slot int, restart func() (io.Writer, error)) (uint64, uint64, error) {
		if slot == middle {
			return 0, 0, lost
		}
		return twoShards(slot, restart)
	}, func(File) {})
	if _, refusal := Check(dir); !errors.Is(err, lost) || refusal == nil {
		t.Fatalf("Write gave %v, and Check %v", err, refusal)
	}
}

// Whatever the manifest and one file hold, a backup that is accepted has the data
// that the manifest's checksums were made of.
func FuzzCheck(f *testing.F) {
	dir := write(f)
	path := filepath.Join(dir, manifestName)
	manifest, err := os.ReadFile(path)
	must(f, err)
	sound, err := Check(dir)
	must(f, err)
	f.Add(manifest, dumps[middle])
	f.Add(manifest, dumpOf(middle, ops.Slots-1, "d"))
	f.Add(manifest[:len(manifest)/2], dumps[0])
	f.Add([]byte(`{"format":1,"files":[{"first_slot":0,"last_slot":-1}]}`), []byte{})
	f.Fuzz(func(t *testing.T, manifest, dump []byte) {
		must(t, errors.Join(os.WriteFile(path, manifest, 0o600), os.WriteFile(pathOf(dir, middle), dump, 0o600)))
		m, err := Check(dir)
		if err == nil && (len(m.Files) != 2 || m.Files[1].SHA256 == sound.Files[1].SHA256 && !bytes.Equal(dump, dumps[middle])) {
			t.Fatalf("accepted %+v with %q", m, dump)
		}
	})
}
