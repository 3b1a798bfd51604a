package identity_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/transport/identity"
)

func ExampleFromKey() {
	// During a rotation: present the new key, and still trust the old one.
	oldKey, newKey := identity.GenerateKey(), identity.GenerateKey()
	_, err := identity.FromKey(fmt.Appendf(nil, "%s# retiring\n%s", newKey, oldKey))
	fmt.Println(err)

	_, err = identity.FromKey([]byte("a password"))
	fmt.Println(err)
	// Output:
	// <nil>
	// cluster key: line 1 is not a key of 64 hexadecimal digits
}

func TestKeyFilesAsPeopleSaveThem(t *testing.T) {
	key, other := strings.Repeat("0a", 32), strings.Repeat("0b", 32)
	secret := func(text string) [32]byte {
		id, err := identity.FromKey([]byte(text))
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		return id.Secret("test")
	}
	for _, text := range []string{
		key + "\r\n",
		"\uFEFF" + key,
		"# ours\r" + key + "\r" + other + "\r",
		"\xFF\xFE" + strings.Join(strings.Split(key+"\r\n", ""), "\x00") + "\x00", // UTF-16
		"\uFEFF# ours\r\n\r\n\t" + strings.ToUpper(key) + " # since May\r\n\r\n",
		key + "\n\uFEFF" + other + "\n",
	} {
		if secret(text) != secret(key) {
			t.Errorf("%q reads as another key", text)
		}
	}
	if secret(other+"\n"+key) == secret(key) {
		t.Error("the first key is not the one in use")
	}
	for text, want := range map[string]string{
		"":                     "no key",
		"# nothing\n":          "no key",
		key[:62]:               "line 1",
		key + "00":             "line 1",
		key + "\n\n" + key[1:]: "line 3",
	} {
		_, err := identity.FromKey([]byte(text))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "0a0a") {
			t.Errorf("%q: got %v, want %q and no secret", text, err, want)
		}
	}
}

// Hosts of different releases must derive the same things from one key.
func TestDerivationIsStable(t *testing.T) {
	id, err := identity.FromKey([]byte(strings.Repeat("0a", 32)))
	if err != nil {
		t.Fatal(err)
	}
	certificate, _ := id.TLSConfig(nil).GetCertificate(nil)
	if got := fmt.Sprintf("%x", certificate.PrivateKey)[:64]; got != "ff08494a56674bb778361cf48bb91cdf2781b0005a31aea4e4023334b20ea66a" {
		t.Errorf("the Ed25519 seed is %s", got)
	}
}

func TestCreateKeyFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "cluster.key")
	if err := identity.CreateKeyFile(path); err != nil {
		t.Fatal(err)
	}
	if info, _ := os.Stat(path); runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("mode %v", info.Mode())
	}
	id, err := identity.FromKeyFile(path)
	if err != nil {
		t.Fatal(err)
	}
	before := id.Secret("test")
	if err := identity.CreateKeyFile(path); !errors.Is(err, fs.ErrExist) || id.Secret("test") != before {
		t.Errorf("creating it again: %v", err)
	}
	if err := os.Truncate(path, 2<<20); err != nil {
		t.Fatal(err)
	}
	if _, err := identity.FromKeyFile(path); err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Errorf("a huge file: %v", err)
	}
}
