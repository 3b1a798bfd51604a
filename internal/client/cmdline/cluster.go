package cmdline

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/base/textfile"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/client"
)

// ClusterFlags are the flags of every command that talks to a cluster.
type ClusterFlags struct {
	endpoints        []string
	timeout          time.Duration
	token, tokenFile string
	tls              bool
	caFile           string
}

// AddClusterFlags adds the flags to a command.
func AddClusterFlags(cmd *cobra.Command) *ClusterFlags {
	f := new(ClusterFlags)
	flags := cmd.Flags()
	flags.StringSliceVar(&f.endpoints, "endpoints", []string{remote.DefaultEndpoint}, "API addresses of any of the hosts, as `HOST:PORT,...`")
	flags.DurationVar(&f.timeout, "timeout", 10*time.Second, "how long to keep trying a request")
	flags.StringVar(&f.token, "token", "", "bearer token; other users can read flags, so prefer RAFT_HOST_TOKEN or --token-file")
	flags.StringVar(&f.tokenFile, "token-file", "", "`FILE` that holds the bearer token, in place of --token")
	flags.BoolVar(&f.tls, "tls", false, "use TLS, trusting the system's authorities")
	flags.StringVar(&f.caFile, "ca", "", "use TLS, trusting the certificates in this PEM `FILE`")
	return f
}

// Config checks the flags, and reads the files that they name.
func (f *ClusterFlags) Config() (client.Config, error) {
	cfg := client.Config{Endpoints: f.endpoints, Token: f.token, Timeout: f.timeout}
	if f.timeout <= 0 {
		return cfg, Usagef("--timeout must be positive")
	}
	if f.tokenFile != "" {
		text, err := textfile.Read(f.tokenFile, 4096)
		if err != nil {
			return cfg, err
		}
		cfg.Token = strings.TrimSpace(text)
	}
	if f.tls || f.caFile != "" {
		cfg.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	if f.caFile != "" {
		text, err := textfile.Read(f.caFile, 16<<20)
		if err != nil {
			return cfg, err
		}
		cfg.TLS.RootCAs = x509.NewCertPool()
		if !cfg.TLS.RootCAs.AppendCertsFromPEM([]byte(text)) {
			return cfg, fmt.Errorf("%s holds no PEM certificate", f.caFile)
		}
	}
	return cfg, nil
}
